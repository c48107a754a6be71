use crate::{command::Spec, guard::*};

pub static RULE: Rule = Rule {
    id: "blocking-del",
    default: Action::Off,
    actions: &[Action::Warn, Action::Rewrite],
    summary: "DEL, which frees a key's memory while every other client waits",
    harm: "Deleting a collection holds the server for as long as it takes to free each of its elements.",
    fix: "Use UNLINK, or set lazyfree-lazy-user-del on the server.",
    details: "\
With `rewrite` DEL is sent as UNLINK, which gives the same reply and frees the memory in the background. The rule is off \
by default because the server then sees UNLINK: in its statistics, and in its ACLs, which must allow it.",
    example_config: "[rules.blocking-del]\naction = \"rewrite\"",
    bad: "DEL leaderboard",
    good: "UNLINK leaderboard",
    settings: &[],
    build: |_| Box::new(BlockingDel),
};

struct BlockingDel;

impl Check for BlockingDel {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        Trigger::Request.only_if(spec.name == "DEL")
    }

    fn request(&self, cx: &mut RuleContext) {
        // With no key, the error must name the command that the client sent.
        let key @ Some(_) = cx.command.first_key() else { return };
        if cx.action() == Action::Rewrite {
            cx.rewrite(Rewrite::Rename("UNLINK"));
            cx.flag(key, "DEL would free the memory while others wait, so it becomes UNLINK");
        } else {
            cx.flag(key, "DEL frees the memory while others wait");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::Harness;

    #[test]
    fn renames_only_a_valid_del_and_only_when_told_to() {
        let mut harness = Harness::of(&RULE, Action::Rewrite);
        assert_eq!(harness.send("del a b").rewrite, Some(Rewrite::Rename("UNLINK")));
        assert_eq!(harness.send("DEL").rewrite, None);
        assert_eq!(Harness::of(&RULE, Action::Warn).send("DEL a").rewrite, None);
    }
}
