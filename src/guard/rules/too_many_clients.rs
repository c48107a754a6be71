use crate::{command::Spec, guard::*};

pub static RULE: Rule = Rule {
    id: "too-many-clients",
    default: Action::Block,
    actions: &[Action::Warn, Action::Block],
    summary: "A service opens more connections than its max_clients",
    harm: "One app's leak would use up the server's connections, and lock the other apps out.",
    fix: "Close or pool the app's connections, or raise the service's max_clients.",
    details: "\
The client gets Redis's own `ERR max number of clients reached`, and is closed. See \
[Limits and drills](limits.md#cap-a-services-connections).",
    example_config: "[[service]]\nname = \"shop\"\naddr = \"127.0.0.1\"\nmax_clients = 3",
    bad: "10 clients: SET cart:{n} book EX 60",
    good: "10 times: SET cart:{n} book EX 60",
    settings: &[],
    build: |_| Box::new(TooManyClients),
};

/// The policy counts the clients, since it is the first to learn their service.
struct TooManyClients;

impl Check for TooManyClients {
    fn triggers(&self, _spec: &Spec) -> Vec<Trigger> {
        Vec::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{command::CommandBuf, guard::testing::Harness};

    const CLOSED: ConnectionEvent = ConnectionEvent::Closed { commands: 0, was_established: true };

    /// The clients named `shop` may have this many connections.
    fn limited(max_clients: Option<u32>) -> Harness {
        let matcher = Matcher { clients: vec![Glob::new("shop")], ..Matcher::default() };
        let service =
            Service { name: "shop".into(), matcher, mode: None, max_clients, owner: None };
        let harness = Harness::of(&RULE, Action::Block);
        Harness { policy: harness.policy.with_services(vec![service]), ..harness }
    }

    fn switch_to(harness: &mut Harness, id: u64, name: &str) {
        harness.client = Client { name: Some(name.into()), ..Client::new(id, None) };
        harness.policy.identify(&mut harness.client);
    }

    fn is_served(harness: &mut Harness, id: u64, name: &str) -> bool {
        switch_to(harness, id, name);
        let plan = harness.send("GET k");
        assert_eq!(plan.disconnects, plan.refusal.is_some());
        !plan.disconnects
    }

    #[test]
    fn a_place_is_free_again_once_its_client_closes_or_changes_service() {
        let harness = &mut limited(Some(2));
        assert_eq!(
            [1, 2, 3, 1].map(|id| is_served(harness, id, "shop")),
            [true, true, false, true]
        );
        harness.connection(1, CLOSED);
        assert!(is_served(harness, 2, "other"));
        assert_eq!([4, 5, 6].map(|id| is_served(harness, id, "shop")), [true, true, false]);
        // It may still log in as another user, and so belong to another service.
        assert!(harness.send("AUTH jobs secret").is_empty());
    }

    #[test]
    fn a_limit_that_a_reload_adds_counts_the_idle_clients_and_keeps_them() {
        let (old, new) = (&mut limited(None), &mut limited(Some(1)));
        for id in [1, 2] {
            switch_to(old, id, "shop");
            old.connection(id, ConnectionEvent::Established);
        }
        new.policy.inherit(&old.policy);
        assert_eq!([3, 2, 1].map(|id| is_served(new, id, "shop")), [false, true, true]);
    }

    #[test]
    fn only_the_first_command_of_a_client_is_judged() {
        let (harness, mut get) = (&mut limited(Some(1)), CommandBuf::from_line("GET k"));
        switch_to(harness, 1, "shop");
        assert!(harness.policy.concerns(&harness.client, &get.command()));
        harness.send("GET k");
        harness.policy.identify(&mut harness.client);
        assert!(!harness.policy.concerns(&harness.client, &get.command()));
    }
}
