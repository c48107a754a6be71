//! The blocks of configuration that a finding offers: an exception, and for some a limit.

use super::Finding;
use crate::{
    command::{self, Keys, Role, Spec},
    guard::{Action, PLACEHOLDERS, rules},
    observe::printable::is_printable,
};

/// A name and its value in TOML. A field without a value is left out.
type Field = (&'static str, Option<String>);

impl Finding {
    /// A block to paste into the configuration. It covers this finding and as little else as it
    /// can. `None` for `(others)`, and for a FLUSHDB in an unknown database.
    pub fn allow(&self) -> Option<String> {
        if self.is_for_all_others() || (self.command == "FLUSHDB" && self.db.is_none()) {
            return None;
        }
        let spec = self.excepted_command();
        let what = [
            ("rule", Some(quoted(&self.rule))),
            ("command", spec.map(|spec| quoted(spec.name))),
            ("key", spec.and_then(|spec| self.key_pattern(spec)).as_deref().map(quoted)),
            ("db", self.db.map(|db| db.to_string())),
            ("script", self.script.as_deref().map(quoted)),
        ];
        let how = [
            // Without this, a pasted block would let KEYS through as it is, or stop attaching TTLs.
            ("keep_rewrite", (self.action == Action::Rewrite).then(|| "true".into())),
            ("reason", Some(quoted("TODO: say why this is safe"))),
        ];
        Some(block("allow", &[&what, &self.sender_fields(), &how]))
    }

    /// For `noisy-service`, a block to paste that slows down the sender's costly command or script.
    pub fn limit(&self) -> Option<String> {
        let is_noisy = *self.rule == *rules::NOISY_SERVICE.id && !self.is_for_all_others();
        let rate = rules::offered_rate(&self.detail).filter(|_| is_noisy)?;
        let (sender, command) = (&self.sender, self.excepted_command().map(|spec| spec.name));
        let names = [sender.service.as_deref(), sender.name.as_deref(), sender.named_user()];
        let script = self.script.as_deref().and_then(|sha| sha.get(..8));
        let name = names.into_iter().flatten().next();
        let id =
            [Some("slow-down"), name, command.or(script)].into_iter().flatten().flat_map(|part| {
                part.split(|it: char| !it.is_ascii_alphanumeric()).filter(|word| !word.is_empty())
            });
        let id: String = Vec::from_iter(id).join("-").to_lowercase().chars().take(60).collect();
        let what = [
            ("id", Some(quoted(id.trim_end_matches('-')))),
            ("action", Some(quoted("delay"))),
            ("command", command.map(quoted)),
            ("script", self.script.as_deref().map(quoted)),
        ];
        let how = [
            ("rate", Some(quoted(rate))),
            ("per", Some(quoted("all"))),
            ("mode", Some(quoted("enforce"))),
            ("message", Some(quoted("It is limited because it slowed down the others."))),
        ];
        Some(block("rule", &[&what, &self.sender_fields(), &how]))
    }

    fn sender_fields(&self) -> [Field; 5] {
        let sender = &self.sender;
        // The configuration trims a user's name, and refuses control characters in it.
        let user = (sender.named_user().filter(|_| sender.service.is_none()))
            .filter(|user| user.trim() == *user && !user.contains(char::is_control));
        // An address changes with each deployment, so it is the last resort.
        let ip = sender.ip.filter(|_| user.is_none() && sender.name.is_none());
        [
            ("service", sender.service.as_deref().map(quoted)),
            ("endpoint", sender.endpoint.as_deref().map(quoted)),
            ("user", user.map(quoted)),
            ("client", sender.name.as_deref().map(|name| quoted(&escape_glob(name)))),
            ("addr", ip.map(|ip| quoted(&ip.to_string()))),
        ]
    }

    /// The command, unless other commands would bring the same finding back: a script arrives by
    /// EVAL, EVALSHA and SCRIPT LOAD, and some rules are not about the command that triggered them.
    fn excepted_command(&self) -> Option<&'static Spec> {
        if self.script.is_some()
            || matches!(
                &*self.rule,
                "script-churn" | "unchecked-script" | "eviction-policy" | "too-many-clients"
            )
        {
            return None;
        }
        command::find(&self.command).filter(|spec| spec.role != Role::Unknown)
    }

    /// An exception must cover all keys of a command, so one with keys of several shapes gets none.
    pub(super) fn key_pattern(&self, spec: &Spec) -> Option<String> {
        let shape = self.shape.as_deref()?;
        let takes_one_key = spec.lists_keys()
            || matches!(spec.keys, Keys::Range { first, last, .. } if Ok(first) == u8::try_from(last));
        let shows_no_other_key =
            || self.example.replace(&format!(" {shape}"), "").replace(" ?", "") == spec.name;
        (takes_one_key || shows_no_other_key()).then(|| glob_of(shape)).filter(|glob| glob != "*")
    }
}

fn block(table: &str, fields: &[&[Field]]) -> String {
    let line = |(name, value): &Field| Some(format!("{name} = {}\n", value.as_ref()?));
    format!(
        "[[{table}]]\n{}",
        fields.iter().copied().flatten().filter_map(line).collect::<String>()
    )
}

/// A pattern that matches every key of this shape.
fn glob_of(shape: &str) -> String {
    // A long shape is cut off at this length, perhaps inside a placeholder or a suffix.
    const CUT_AT: usize = 120;
    let start = shape.strip_suffix("...").or((shape.len() >= CUT_AT).then_some(shape));
    let mut glob = match start.map(|start| &start[..start.floor_char_boundary(CUT_AT)]) {
        Some(start) => escape_glob(start.rsplit_once('{').map_or(start, |(start, _)| start)) + "*",
        None => escape_glob(shape),
    };
    for placeholder in PLACEHOLDERS {
        glob = glob.replace(placeholder, "*");
    }
    glob
}

fn escape_glob(text: &str) -> String {
    let escape = |c| matches!(c, '*' | '?' | '[' | ']' | '\\').then_some('\\');
    text.chars().flat_map(|c| escape(c).into_iter().chain([c])).collect()
}

/// A TOML string with escapes for whatever is not printable.
fn quoted(text: &str) -> String {
    let escaped = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        _ if is_printable(c) => c.into(),
        _ => format!("\\U{:08X}", u32::from(c)),
    };
    format!("\"{}\"", text.chars().map(escaped).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::{Glob, ShapeFolder};

    #[test]
    fn the_pattern_of_a_shape_matches_the_key_that_the_shape_came_from() {
        let parts = "user lock 42 v2 deadbeef01 ann@example.com 10.0.0.1 é заказ 订单 {id} {i \
            550e8400-e29b-41d4-a716-446655440000 : : : / . ... - _ { } [ ] * ? \\ = \0";
        let parts: Vec<_> = parts.split(' ').chain([" "]).collect();
        let (mut random, mut folder) = (fastrand::Rng::with_seed(1), ShapeFolder::default());
        for _ in 0..20_000 {
            let length = if random.bool() { random.usize(1..8) } else { random.usize(..80) };
            let key: String = (0..length).map(|_| parts[random.usize(..parts.len())]).collect();
            let shape = folder.shape(key.as_bytes());
            assert!(Glob::new(glob_of(&shape)).matches(key.as_bytes()), "{shape} {key:?}");
        }
    }
}
