//! `respguard explain`: judges one command with the code that serves, and says what would happen.

use std::{
    ffi::OsString,
    net::{IpAddr, SocketAddr},
    process::ExitCode,
    time::Instant,
};

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use bstr::BStr;
use clap::Args;
use humantime::format_duration;

use super::{
    check::describe_ttl,
    flags::PolicyFlags,
    page::{TextPage, coloured, dimmed},
};
use crate::{
    command::{Change, Command, CommandBuf, Role},
    config::{
        Config,
        units::{MODES, show_size},
    },
    guard::{
        Action, ActiveRule, Client, DeferredCheck, Exception, FindingSink, Occurrence, Plan,
        Policy, Rewrite, RuleInfo, RuleInput, Script, ScriptSource, Scripts, TeamRule, TtlPolicies,
        rules,
    },
    observe::printable,
    resp,
    session::fixed_refusal,
};

#[derive(Args)]
pub struct ExplainFlags {
    #[command(flatten)]
    policy: PolicyFlags,

    /// The database that the client has selected
    #[arg(long, value_name = "N", default_value_t = 0)]
    db: u32,

    /// The user that the client is logged in as
    #[arg(long, value_name = "NAME", default_value = "default")]
    user: String,

    /// The name that the client gave itself
    #[arg(long, value_name = "NAME")]
    client: Option<String>,

    /// The client's IP address
    #[arg(long, value_name = "IP", default_value = "127.0.0.1")]
    addr: IpAddr,

    /// The command comes between MULTI and EXEC
    #[arg(long)]
    in_multi: bool,

    /// The number of keys in the database, which decides about KEYS inside MULTI
    #[arg(long, value_name = "N", default_value_t = 0)]
    db_size: u64,

    /// The command, as separate words or as one line in quotes
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    words: Vec<OsString>,
}

pub fn run(flags: ExplainFlags) -> anyhow::Result<ExitCode> {
    let config = flags.policy.source().load()?;
    let mut client = Client {
        endpoint: config.server.endpoints[0].name.clone(),
        db: Some(flags.db),
        user: Some(flags.user.into()),
        name: flags.client.map(Into::into),
        in_transaction: flags.in_multi,
        ..Client::new(1, Some(SocketAddr::new(flags.addr, 0)))
    };
    config.policy.identify(&mut client);
    let mut buffer = CommandBuf::new(&split(flags.words));
    let (command, now) = (buffer.command(), Instant::now());
    let source = ScriptSource::of(&command);
    let script = source.as_ref().map(|source| Scripts::default().resolve(source, Instant::now));
    let lua = if let Some(ScriptSource::Text(text)) = source { text } else { &[] };
    let db_size = Some(flags.db_size);
    let input = RuleInput { command, client: &client, now, script: script.as_deref(), db_size };
    explanation(&config, &input, &String::from_utf8_lossy(lua)).print()?;
    Ok(ExitCode::SUCCESS)
}

fn split(words: Vec<OsString>) -> Vec<Vec<u8>> {
    let words: Vec<_> = words.into_iter().map(OsString::into_encoded_bytes).collect();
    match &words[..] {
        [line] => resp::split_inline(line).unwrap_or(words),
        _ => words,
    }
}

fn explanation(config: &Config, input: &RuleInput, lua: &str) -> TextPage {
    let (plan, found) = judge(&config.policy, input);
    let mut page = TextPage::default();
    page.heading(quote(input.command.args()));
    let mut facts = outcome(&config.policy, input, &plan);
    let Client { service, endpoint, .. } = input.client;
    facts.extend(endpoint.iter().map(|name| ("endpoint", name.to_string())));
    facts.extend(service.iter().map(|name| {
        ("service", format!("{name}, in {} mode", MODES.name(config.policy.mode_for(input.client))))
    }));
    facts.extend(caveats(config, input).into_iter().map(|caveat| ("note", caveat)));
    page.facts(facts);
    if let Some(refusal) = fixed_refusal(&input.command).as_ref().or(plan.refusal.as_ref()) {
        page.heading("The client gets");
        page.verbatim(2, format_args!("-{}", printable(refusal)));
    }
    for ExplainedFinding { rule, action, detail } in &found.findings {
        show_rule(&mut page, rule, *action, ("why", printable(detail).to_string()));
        if let Some(marked) = mark_line(lua, detail) {
            page.verbatim(2, marked);
        }
    }
    for DeferredCheck { due, command, pending, .. } in &found.checks {
        let delay = format_duration(due.saturating_duration_since(input.now));
        let command = quote(command.iter().map(Vec::as_slice));
        let check = format!("after {delay} the proxy asks `{command}`, and the answer decides");
        show_rule(&mut page, &pending.rule, pending.action, ("only if", check));
    }
    for rule in config.policy.rules() {
        let has_acted = found.findings.iter().any(|finding| finding.rule.id == rule.info.id);
        let (exception, effect) = match has_acted {
            true => (
                exception_that_ended(config, rule, input),
                "an exception would match, but has ended",
            ),
            false => (exception_that_applied(config, rule, input), "allowed by an exception"),
        };
        if let Some(exception) = exception {
            page.heading(format_args!("{}: {effect}", rule.info.id));
            page.paragraph(2, printable(&exception.to_string()));
        }
    }
    page.gap();
    page.paragraph(
        0,
        dimmed("Rules that judge a reply or a history need traffic, and are left out."),
    );
    page
}

fn outcome(policy: &Policy, input: &RuleInput, plan: &Plan) -> Vec<(&'static str, String)> {
    let (command, mut facts) = (input.command, Vec::new());
    let (action, summary) = match (&plan.verdict, plan.rewrite) {
        _ if plan.refusal.is_some() && input.client.in_transaction => {
            (Action::Block, "refused, which aborts the transaction")
        }
        _ if plan.refusal.is_some() || fixed_refusal(&command).is_some() => {
            (Action::Block, "refused")
        }
        (_, None) if plan.delay_until.is_some() => (Action::Delay, "forwarded after a wait"),
        (_, Some(Rewrite::AttachExpiry)) => (Action::Rewrite, "forwarded, and followed by a TTL"),
        (_, Some(_)) => (Action::Rewrite, "rewritten"),
        (Some(verdict), _) if !verdict.enforced && verdict.action > Action::Warn => {
            (Action::Warn, "forwarded unchanged and reported, since the proxy only observes")
        }
        (Some(_), _) => (Action::Warn, "forwarded unchanged, with a warning"),
        (None, _) => (Action::Off, "forwarded unchanged"),
    };
    facts.push((
        "verdict",
        if action == Action::Off { summary.into() } else { coloured(action, summary) },
    ));
    match plan.rewrite {
        Some(Rewrite::Walk(limits)) => {
            let pattern = quote(command.arg(1));
            let (time, size) = (format_duration(limits.timeout), limits.result_bytes as u64);
            facts
                .push(("sent", format!("SCAN 0 MATCH {pattern} COUNT ..., until the cursor is 0")));
            facts.push(("limits", format!("{time} and {}, then an error", show_size(size))));
        }
        Some(Rewrite::AppendExpiry(millis)) => {
            facts.push(("sent", format!("{} PX {millis}", quote(command.args()))));
            facts.extend(attached_ttls(policy, input, ""));
        }
        Some(Rewrite::AttachExpiry) => {
            facts.extend(attached_ttls(policy, input, ", if the write leaves it without expiry"));
        }
        Some(Rewrite::Rename(name)) => {
            facts.push(("sent", format!("{name} {}", quote(command.args().skip(1)))));
        }
        Some(Rewrite::SetNumber { at, number }) => {
            let (before, after) = (command.args().take(at), command.args().skip(at + 1));
            let sent = format!("{} {number} {}", quote(before), quote(after));
            facts.push(("sent", sent.trim_end().into()));
        }
        None => {}
    }
    facts
}

fn attached_ttls(policy: &Policy, input: &RuleInput, when: &str) -> Vec<(&'static str, String)> {
    let mut facts = Vec::new();
    input.command.for_each_change(None, |key, change| {
        let db = match change {
            Change::Settled => return,
            Change::Received { db: db @ Some(_), .. } => db,
            _ => input.client.db,
        };
        facts.extend(policy.ttls.covering(db, key).map(|policy| {
            let (key, ttl, prefix) =
                (quote([key]), describe_ttl(policy), BStr::new(&policy.prefix));
            let delay = match (policy.grace.as_millis(), input.command.spec.is_counter()) {
                (..1000, true) => ", after a second in which the app may set its own".into(),
                (0, false) => String::new(),
                _ => format!(", after its grace of {}", format_duration(policy.grace)),
            };
            ("ttl", format!("{key} gets {ttl} by the policy for {prefix:?}{delay}{when}"))
        }));
    });
    facts
}

/// Notes on how a running proxy's verdict could differ from this one.
fn caveats(config: &Config, input: &RuleInput) -> Vec<String> {
    let (policy, Command { spec, .. }) = (&config.policy, input.command);
    let fixed = [
        (
            spec.role == Role::Unknown,
            "a running proxy asks the server about this command; here it counts as a write",
        ),
        (
            input.script.is_some_and(Script::is_unseen),
            "a proxy that has seen the script judges its text; explain that with EVAL",
        ),
    ];
    let fixed = fixed.into_iter().filter(|(holds, _)| *holds).map(|(_, text)| text.to_owned());
    let unix_millis = || policy.clock.unix_millis(input.now);
    let team_rules =
        policy.rules().iter().filter(|rule| rule.action != Action::Off).filter_map(|rule| {
            let team = rule.team.as_ref().filter(|team| !team.has_ended(unix_millis))?;
            team.matcher.select(input, unix_millis)?;
            let id = &rule.info.id;
            let drill = team.drill.map(|drill| format!("with --drills, {id} may {drill}"));
            drill.or(team.limit.map(|limit| format!("{id} acts on more than {limit}")))
        });
    fixed.chain(team_rules).collect()
}

fn show_rule(page: &mut TextPage, rule: &RuleInfo, action: Action, cause: (&str, String)) {
    page.heading(format_args!("{}: {}", rule.id, coloured(action, action)));
    page.facts([cause, ("harm", rule.harm.to_string()), ("fix", rule.fix.to_string())]);
}

/// The script with the line marked that a finding's detail starts with.
fn mark_line(lua: &str, detail: &str) -> Option<String> {
    let number: usize = detail.strip_prefix("line ")?.split_once(' ')?.0.parse().ok()?;
    let before: usize = lua.split_inclusive('\n').take(number.checked_sub(1)?).map(str::len).sum();
    let line = lua[before..].lines().next()?;
    let start = before + line.len() - line.trim_start().len();
    let marked = AnnotationKind::Primary.span(start..start + line.trim().len());
    let snippet = Snippet::source(lua).annotation(marked);
    Some(Renderer::styled().render(&[Group::with_level(Level::WARNING).element(snippet)]))
}

/// An exception that matches, if the rule would have acted without it.
fn exception_that_applied<'a>(
    config: &Config,
    rule: &'a ActiveRule,
    input: &RuleInput,
) -> Option<&'a Exception> {
    let unix_millis = || config.policy.clock.unix_millis(input.now);
    let exception =
        input.calls().find_map(|call| rule.exceptions.covering(input, Some(&call), unix_millis))?;
    let id = &*rule.info.id;
    let strict_rule = match &rule.team {
        Some(team) => TeamRule::clone(team).activate(id, rule.action),
        None => ActiveRule::built_in(rules::find(id)?, rule.action, rule.settings.clone()),
    };
    let Policy { mode, share, ttls, .. } = &config.policy;
    let strict = Policy::new(*mode, *share, vec![strict_rule], TtlPolicies::new(ttls.all().into()));
    let (plan, would_find) = judge(&strict, input);
    let would_act = plan.verdict.is_some() || !would_find.checks.is_empty();
    would_act.then_some(exception)
}

/// An exception that matches but is past its `until`.
fn exception_that_ended<'a>(
    config: &Config,
    rule: &'a ActiveRule,
    input: &RuleInput,
) -> Option<&'a Exception> {
    let unix_millis = || config.policy.clock.unix_millis(input.now);
    let would_match = |exception: &&Exception| {
        exception.has_ended(unix_millis)
            && input.calls().any(|call| exception.matcher.excepts(input, Some(&call), unix_millis))
    };
    rule.exceptions.iter().find(would_match)
}

/// Words as redis-cli takes them, long ones cut short.
fn quote<'a>(words: impl IntoIterator<Item = &'a [u8]>) -> String {
    const LONGEST: usize = 60;
    let is_plain = |byte: &u8| byte.is_ascii_graphic() && !b"\"'\\".contains(byte);
    let quote = |word: &[u8]| {
        let (shown, cut) =
            if word.len() > LONGEST { (&word[..LONGEST], "...") } else { (word, "") };
        if !shown.is_empty() && shown.iter().all(is_plain) {
            format!("{}{cut}", BStr::new(shown))
        } else {
            format!("{:?}{cut}", BStr::new(shown)).replace("\\'", "'")
        }
    };
    words.into_iter().map(quote).collect::<Vec<_>>().join(" ")
}

fn judge(policy: &Policy, input: &RuleInput) -> (Plan, CollectedFindings) {
    let mut found = CollectedFindings::default();
    (policy.judge_request(input, &mut found), found)
}

#[derive(Default)]
struct CollectedFindings {
    findings: Vec<ExplainedFinding>,
    checks: Vec<DeferredCheck>,
}

struct ExplainedFinding {
    rule: RuleInfo,
    action: Action,
    detail: String,
}

impl FindingSink for CollectedFindings {
    fn occurrence(&mut self, &Occurrence { rule, action, detail, .. }: &Occurrence) {
        self.findings.push(ExplainedFinding {
            rule: rule.clone(),
            action,
            detail: detail.to_string(),
        });
    }

    fn defer(&mut self, check: DeferredCheck) {
        self.checks.push(check);
    }
}
