use crate::{
    command::{Command, Spec},
    guard::*,
};

pub static RULE: Rule = Rule {
    id: "big-value",
    default: Action::Warn,
    actions: &[Action::Warn, Action::Block],
    summary: "A very large argument, very many arguments, or a huge SETBIT or SETRANGE offset",
    harm: "Other clients wait while Redis copies it, and again whenever it is read, replicated or freed.",
    fix: "Compress or split the value, send long lists in batches, and keep files in an object store.",
    details: "\
SETBIT and SETRANGE fill the string with zeros up to their offset, so a short command can allocate 512 MB.",
    example_config: "",
    bad: "SET report:7 {2mb}",
    good: "8 times: SET report:7:part:{n} {256kb}",
    settings: &[MAX_SIZE, MAX_ARGUMENTS, MAX_OFFSET],
    build: |settings| {
        Box::new(BigValue {
            max_size: settings.number(&MAX_SIZE) as usize,
            max_arguments: settings.number(&MAX_ARGUMENTS) as usize,
            max_offset: settings.number(&MAX_OFFSET),
        })
    },
};

const MAX_SIZE: Setting =
    Setting { name: "max_size", default: Value::Bytes(1 << 20), about: "The largest argument" };
const MAX_ARGUMENTS: Setting = Setting {
    name: "max_arguments",
    default: Value::Count(10_000),
    about: "The most arguments after the command's name",
};
const MAX_OFFSET: Setting = Setting {
    name: "max_offset",
    default: Value::Bytes(64 << 20),
    about: "How far into a string SETBIT and SETRANGE may reach",
};

struct BigValue {
    max_size: usize,
    max_arguments: usize,
    max_offset: u64,
}

impl Check for BigValue {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        vec![match spec.name {
            "SETBIT" | "SETRANGE" => Trigger::Request,
            _ => Trigger::LargeRequest { bytes: self.max_size, args: self.max_arguments },
        }]
    }

    fn request(&self, cx: &mut RuleContext) {
        let command = cx.command;
        let (name, arguments) = (command.name(), command.arg_count() - 1);
        let mut sizes = command.args().map(<[u8]>::len).enumerate();
        if let Some((at, size)) = sizes.find(|&(_, size)| size > self.max_size) {
            let key = command.key_positions().take_while(|&key| key <= at).last();
            let key = key.and_then(|key| command.arg(key));
            cx.flag(key, format_args!("an argument of {name} has {size} bytes"));
        } else if arguments > self.max_arguments {
            cx.flag(command.first_key(), format_args!("{name} has {arguments} arguments"));
        } else if let Some(offset) = byte_offset(&command).filter(|&at| at > self.max_offset) {
            cx.flag(command.first_key(), format_args!("{name} pads the value to {offset} bytes"));
        }
    }
}

fn byte_offset(command: &Command) -> Option<u64> {
    let units_per_byte = match command.name() {
        "SETBIT" => 8,
        "SETRANGE" => 1,
        _ => return None,
    };
    Some(u64::try_from(command.integer(2)?).ok()? / units_per_byte)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::Harness;

    #[test]
    fn each_limit_is_the_last_value_that_passes() {
        let mut harness = Harness::of(&RULE, Action::Block);
        for over in [0, 1] {
            for line in [
                format!("MSET a 1 b {}", "x".repeat((1 << 20) + over)),
                format!("DEL{}", " k".repeat(10_000 + over)),
                format!("SETRANGE k {} x", (64 << 20) + over),
                format!("SETBIT k {} 1", ((64 << 20) + over) * 8),
            ] {
                assert_eq!(harness.send(&line).refusal.is_some(), over == 1, "{line:.20}");
            }
        }
    }

    #[test]
    fn many_modest_values_may_add_up() {
        let pair = format!(" k {}", "x".repeat(600_000));
        assert!(!Harness::of(&RULE, Action::Warn).flags(&format!("MSET{pair}{pair}")));
    }
}
