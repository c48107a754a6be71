//! Finds the few matchers that a request can match, so that a thousand cost about as much as one.
//!
//! Each matcher is filed under the values of one of its fields: the field whose values the fewest
//! other matchers share. A look-up may return a matcher that then fails, but it misses none.

use aho_corasick::AhoCorasick;
use foldhash::HashMap;
use ipnet::IpNet;

use crate::guard::{CommandPattern, Glob, Matcher, Reach, RuleInput, fingerprint_of};

/// Up to this many matchers are quicker to try than to look up.
const FEW: usize = 3;

#[derive(Debug, Default)]
pub struct MatcherIndex {
    /// The matchers that are filed under nothing, and so may match any request.
    unfiled: Vec<usize>,
    filed: Vec<usize>,
    keys: Literals,
    clients: Literals,
    /// By the fingerprint of a field and its value.
    exact: HashMap<u64, Vec<usize>>,
    fields: Vec<Field>,
}

/// A field whose values are compared whole.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Field {
    ModuleCommand,
    Db,
    User,
    Script,
    Service,
    Endpoint,
    /// A network with a prefix of this many bits.
    Network(u8),
}

/// What a matcher is filed under.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Term {
    InKey(Vec<u8>),
    InClientName(Vec<u8>),
    Exact(Field, u64),
}

/// Matchers by a text that must occur somewhere in a key or a name.
#[derive(Debug, Default)]
struct Literals {
    searcher: Option<AhoCorasick>,
    matchers: Vec<Vec<usize>>,
}

impl MatcherIndex {
    /// Takes each matcher with the number by which look-ups return it.
    pub fn new(matchers: &[(usize, &Matcher)]) -> Self {
        let mut index = Self::default();
        let mut sharers: HashMap<Term, usize> = HashMap::default();
        for term in matchers.iter().flat_map(|(_, matcher)| terms(matcher)).flatten().flatten() {
            *sharers.entry(term).or_default() += 1;
        }
        let (mut keys, mut clients) = (HashMap::default(), HashMap::default());
        for &(number, matcher) in matchers {
            let Some(terms) = rarest_terms(matcher, &sharers).filter(|_| matchers.len() > FEW)
            else {
                index.unfiled.push(number);
                continue;
            };
            index.filed.push(number);
            for term in terms {
                let list = match term {
                    Term::InKey(text) => keys.entry(text).or_default(),
                    Term::InClientName(text) => clients.entry(text).or_default(),
                    Term::Exact(field, value) => {
                        if !index.fields.contains(&field) {
                            index.fields.push(field);
                        }
                        index.exact.entry(value).or_default()
                    }
                };
                Vec::push(list, number);
            }
        }
        Self { keys: Literals::new(keys), clients: Literals::new(clients), ..index }
    }

    pub fn unfiled(&self) -> &[usize] {
        &self.unfiled
    }

    /// The filed matchers that may match, in ascending order.
    pub fn candidates(&self, input: &RuleInput) -> Vec<usize> {
        let mut found = Vec::new();
        if !self.filed.is_empty() && self.search(input, &mut found).is_none() {
            return self.filed.clone();
        }
        found.sort_unstable();
        found.dedup();
        found
    }

    /// `None` if a fact is unknown, so that any matcher may match.
    fn search(&self, input: &RuleInput, found: &mut Vec<usize>) -> Option<()> {
        let client = input.client;
        for &field in &self.fields {
            let mut add = |value: u64| found.extend(self.exact.get(&value).into_iter().flatten());
            match field {
                Field::Db => add(fingerprint_of((field, input.db()?))),
                Field::User => add(fingerprint_of((field, client.user.as_deref()?))),
                Field::Service => {
                    client.user.as_ref()?;
                    client.service.iter().for_each(|name| add(fingerprint_of((field, &**name))));
                }
                Field::Endpoint => {
                    client.endpoint.iter().for_each(|name| add(fingerprint_of((field, &**name))));
                }
                Field::Script => {
                    let sha = input.script.and_then(|script| script.sha);
                    sha.into_iter().for_each(|sha| add(fingerprint_of((field, sha))));
                }
                Field::Network(bits) => {
                    let ip = client.address.map(|address| address.ip().to_canonical());
                    let network = ip.and_then(|ip| IpNet::new(ip, bits).ok());
                    network.into_iter().for_each(|net| add(fingerprint_of((field, net.trunc()))));
                }
                Field::ModuleCommand => {
                    let calls = input.calls().filter(|call| call.spec.is_outside_table());
                    for name in calls.filter_map(|call| call.first_word()) {
                        add(fingerprint_of((field, name.to_ascii_uppercase())));
                    }
                }
            }
        }
        client.name.iter().try_for_each(|name| self.clients.search(name.as_bytes(), found))?;
        if self.keys.matchers.is_empty() {
            return Some(());
        }
        input
            .command
            .key_pattern()
            .into_iter()
            .try_for_each(|text| self.keys.search(text, found))?;
        let is_unknown = input.reaches(|reach| match reach {
            Reach::Key(key) | Reach::Argument(key) => self.keys.search(key, found).is_none(),
            Reach::Prefix(_) => true,
        });
        (!is_unknown).then_some(())
    }
}

impl Literals {
    /// A request with more hits than this is tried against every matcher, to bound the list.
    const MAX_HITS: usize = 4096;

    fn new(by_text: HashMap<Vec<u8>, Vec<usize>>) -> Self {
        if by_text.is_empty() {
            return Self::default();
        }
        let (texts, matchers): (Vec<_>, Vec<_>) = by_text.into_iter().unzip();
        Self { searcher: AhoCorasick::builder().prefilter(false).build(texts).ok(), matchers }
    }

    fn search(&self, text: &[u8], found: &mut Vec<usize>) -> Option<()> {
        if self.matchers.is_empty() {
            return Some(());
        }
        self.searcher.as_ref()?.find_overlapping_iter(text).try_for_each(|hit| {
            found.extend(&self.matchers[hit.pattern()]);
            (found.len() <= Self::MAX_HITS).then_some(())
        })
    }
}

/// One term for each value of the field that best tells this matcher from the others.
fn rarest_terms(matcher: &Matcher, sharers: &HashMap<Term, usize>) -> Option<Vec<Term>> {
    let rarest = |choices: Vec<Term>| choices.into_iter().min_by_key(|term| sharers[term]);
    terms(matcher)
        .into_iter()
        .filter_map(|values| values.into_iter().map(rarest).collect::<Option<Vec<_>>>())
        .filter(|terms| !terms.is_empty())
        .min_by_key(|terms| terms.iter().map(|term| sharers[term]).max())
}

/// For each field, and each of its values, the terms that the value could be filed under.
fn terms(matcher: &Matcher) -> [Vec<Vec<Term>>; 9] {
    fn exact(field: Field, value: impl std::hash::Hash) -> Vec<Term> {
        vec![Term::Exact(field, fingerprint_of((field, value)))]
    }
    let literals = |globs: &[Glob], term: fn(Vec<u8>) -> Term| {
        globs.iter().map(|glob| glob.literals().into_iter().map(term).collect()).collect()
    };
    let names = |field, names: &[String]| names.iter().map(|name| exact(field, name)).collect();
    let module_command = |pattern: &CommandPattern| match pattern {
        CommandPattern::Other(name) => exact(Field::ModuleCommand, name.as_bytes()),
        _ => Vec::new(),
    };
    let network = |net: &IpNet| exact(Field::Network(net.prefix_len()), net.trunc());
    [
        literals(&matcher.keys, Term::InKey),
        matcher.scripts.iter().map(|sha| exact(Field::Script, sha)).collect(),
        matcher.commands.iter().map(module_command).collect(),
        names(Field::User, &matcher.users),
        names(Field::Service, &matcher.services),
        literals(&matcher.clients, Term::InClientName),
        matcher.addresses.iter().map(network).collect(),
        matcher.dbs.iter().map(|db| exact(Field::Db, db)).collect(),
        names(Field::Endpoint, &matcher.endpoints),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        command::CommandBuf,
        guard::{Client, ScriptSource, Scripts, testing::start_of_time},
    };

    const GLOBS: [&str; 8] = ["a:*", "a:b*", "*:c", "?:b", "*", "[ab]:c", "b\\:*", "a*b*c"];
    const NAMES: [&str; 4] = ["a:b", "a:b:c", "b:c", "x"];
    const LINES: [&str; 7] = [
        "GET {}",
        "MGET {} {}",
        "KEYS {}",
        "SORT x GET {}*",
        "json.set x {}",
        "EVAL redis.call('json.set',ARGV[1]);redis.call('get',ARGV[1]) 0 {}",
        "EVAL redis.call('select',1) 1 {}",
    ];

    fn some<T>(rng: &mut fastrand::Rng, values: &[&str], make: impl Fn(&str) -> T) -> Vec<T> {
        let count = rng.choice([0, 0, 0, 0, 1, 2]).unwrap();
        (0..count).map(|_| make(rng.choice(values).unwrap())).collect()
    }

    #[test]
    fn no_matcher_that_matches_is_missed() {
        let (rng, scripts) = (&mut fastrand::Rng::with_seed(1), Scripts::default());
        let networks = ["10.0.0.9/8", "10.0.0.1/32", "::/0"];
        let matchers = Vec::from_iter((0..300).map(|_| Matcher {
            commands: some(rng, &["JSON.SET", "JSON.GET"], |name| {
                CommandPattern::Other(name.into())
            }),
            keys: some(rng, &GLOBS, |glob| Glob::new(glob)),
            dbs: some(rng, &["0", "1"], |db| db.parse().unwrap()),
            users: some(rng, &NAMES, str::to_owned),
            clients: some(rng, &GLOBS, |glob| Glob::new(glob)),
            addresses: some(rng, &networks, |network| network.parse().unwrap()),
            services: some(rng, &NAMES, str::to_owned),
            endpoints: some(rng, &NAMES, str::to_owned),
            scripts: Vec::new(),
        }));
        let index = MatcherIndex::new(&Vec::from_iter(matchers.iter().enumerate()));
        let (mut matched, mut ruled_out) = (0, 0);
        for _ in 0..500 {
            let address = rng.choice(["10.0.0.1:1", "[::ffff:10.1.0.1]:1", "[::1]:1", ""]).unwrap();
            let mut name = || NAMES.get(rng.usize(..5)).map(|&name| name.into());
            let (user, service, endpoint, name) = (name(), name(), name(), name());
            let db = rng.choice([Some(0), Some(1), None]).unwrap();
            let client = &Client {
                user,
                service,
                endpoint,
                name,
                db,
                ..Client::new(1, address.parse().ok())
            };
            let line = rng.choice(LINES).unwrap().replace("{}", rng.choice(NAMES).unwrap());
            let mut buffer = CommandBuf::from_line(&line);
            let command = buffer.command();
            let script =
                ScriptSource::of(&command).map(|text| scripts.resolve(&text, start_of_time));
            let (now, script) = (start_of_time(), script.as_deref());
            let input = RuleInput { command, client, now, script, db_size: None };
            let found = [index.unfiled(), &index.candidates(&input)].concat();
            ruled_out += matchers.len() - found.len();
            for (number, matcher) in matchers.iter().enumerate() {
                if matcher.select(&input, || 0).is_some() || matcher.excepts(&input, None, || 0) {
                    assert!(found.contains(&number), "{line} from {client:?}: {matcher:?}");
                    matched += 1;
                }
            }
        }
        assert!(matched > 5000 && ruled_out > 5000, "{matched} {ruled_out}");
    }
}
