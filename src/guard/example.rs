//! Shows a command without its values.

use std::fmt;

use super::shape;
use crate::command::{Command, Condition, Expiry};

/// Displays as `HSET user:{id} ? ?`: keys become shapes, and everything else a question mark.
pub struct Example<'a>(pub Command<'a>);

impl fmt::Display for Example<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const SHOWN_ARGS: usize = 6;
        let command = self.0;
        let set = command.set_options().filter(|_| command.name() == "SET");
        let count = if set.is_some() { 3 } else { command.arg_count() };
        let mut keys = command.key_positions().peekable();
        f.write_str(command.name())?;
        for (at, arg) in
            command.args().enumerate().take(count).skip(command.name().split(' ').count())
        {
            if at > SHOWN_ARGS {
                return f.write_str(" ...");
            } else if keys.next_if_eq(&at).is_some() || command.spec.lists_keys() {
                write!(f, " {}", shape(arg))?;
            } else {
                f.write_str(" ?")?;
            }
        }
        let Some(set) = set else { return Ok(()) };
        match set.condition {
            Condition::IfAbsent => f.write_str(" NX")?,
            Condition::IfPresent => f.write_str(" XX")?,
            Condition::Always | Condition::ByValue => {}
        }
        match set.expiry {
            // The unit stays as it was sent, since it may be what the finding is about.
            Expiry::In(_) | Expiry::At(_) => {
                let sent = (3..command.arg_count()).rev().find_map(|at| {
                    let mut options = ["EX", "PX", "EXAT", "PXAT"].into_iter();
                    options
                        .find(|option| command.is_option(at, option))
                        .zip(command.integer(at + 1))
                });
                sent.map_or(Ok(()), |(option, time)| write!(f, " {option} {time}"))
            }
            Expiry::Keep => f.write_str(" KEEPTTL"),
            Expiry::Unnamed | Expiry::Persist => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::CommandBuf;

    #[test]
    fn values_never_show() {
        for (line, shown) in [
            ("set lock:17 secret nx ex 5", "SET lock:{id} ? NX EX 5"),
            ("SET k v px 1798913345000", "SET k ? PX 1798913345000"),
            ("SET k v EXAT 1798913345000 IFEQ 7", "SET k ? EXAT 1798913345000"),
            ("SET k v IFEQ secret", "SET k ?"),
            ("CONFIG SET requirepass secret", "CONFIG SET ? ?"),
            ("MSET a 1 b 2 c 3 d 4", "MSET a ? b ? c ? ..."),
            ("secret secret", "UNKNOWN ?"),
        ] {
            assert_eq!(Example(CommandBuf::from_line(line).command()).to_string(), shown);
        }
    }
}
