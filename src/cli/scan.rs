//! `respguard scan`: shows what is in Redis, and gives old keys their policy's TTL.

use std::{io::Write, process::ExitCode, time::Duration};

use clap::{
    ValueEnum,
    builder::{PossibleValue, PossibleValuesParser, TypedValueParser},
};

use super::{
    page::{KEY_PROGRESS, progress_bar},
    servers::{LOGIN_HELP, ServerFlags},
    signals::Signals,
};
use crate::{
    admin::scan::{ScanOptions, TtlPlan, scan},
    config::{ConfigError, Mistake, units},
    report::scan::{Gap, ScanFormat, Tally, WarningKind},
};

const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(clap::Args)]
#[command(after_help = LOGIN_HELP)]
pub struct ScanFlags {
    #[command(flatten)]
    servers: ServerFlags,
    /// Give each key that is under a [[ttl]] policy and has no expiry the policy's TTL
    #[arg(long, requires = "config")]
    apply: bool,
    /// The most that --apply adds to a TTL at random [default: half the TTL, or a larger jitter]
    #[arg(long, value_name = "TIME", value_parser = |text: &str| units::time(text, YEAR))]
    spread: Option<Duration>,
    /// Wait this long between steps, to take less of the server's time
    #[arg(long, value_name = "TIME", value_parser = |text: &str| units::time(text, YEAR))]
    pause: Option<Duration>,
    /// How to print the report
    #[arg(long, value_enum, default_value = "text")]
    format: ScanFormat,
    /// The most shapes and keys in each list
    #[arg(long, value_name = "N", default_value_t = 20)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    limit: u16,
    /// The size above which a key is a warning
    #[arg(long, value_name = "SIZE", default_value = "10mb")]
    #[arg(value_parser = |text: &str| units::size(text, 1..=1 << 40))]
    big_key: u64,
    /// The warnings that give exit code 1
    #[arg(long, value_name = "WARNING", value_delimiter = ',', default_value = "never")]
    #[arg(value_parser = warning_kinds())]
    fail_on: Vec<&'static [WarningKind]>,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(flags: ScanFlags) -> anyhow::Result<ExitCode> {
    let mut choice = flags.servers.load()?;
    if flags.apply && choice.config.policy.ttls.all().iter().all(|policy| policy.ttl.is_none()) {
        let mistake = Mistake::new("--apply needs a [[ttl]] policy in the configuration");
        return Err(ConfigError::from(mistake.help("run without it for suggestions")).into());
    }
    let servers = choice.find_servers().await?;
    let policy = &choice.config.policy;
    let plan = TtlPlan::new(policy, flags.spread);
    let mut tally = Tally::new(flags.limit.into(), flags.big_key, plan.rows());
    let options = ScanOptions { db: choice.db, apply: flags.apply, pause: flags.pause, plan };

    let progress = progress_bar(KEY_PROGRESS);
    let mut signals = Signals::catch()?;
    tokio::select! {
        result = scan(&servers, &options, &mut tally, &progress) => result?,
        _ = signals.next() => tally.add_gap(Gap::Failure, "The scan was interrupted.".into()),
    }
    drop(progress);

    let report = tally.finish(servers.addresses(), flags.apply, &policy.ttls);
    let mut out = anstream::stdout().lock();
    report.write(flags.format, &mut out)?;
    out.flush()?;
    Ok(ExitCode::from(u8::from(report.fails(&flags.fail_on.concat()))))
}

/// Parses the name of one kind, `warn` for all of them, or `never` for none.
fn warning_kinds() -> impl TypedValueParser<Value = &'static [WarningKind]> {
    let all = WarningKind::value_variants();
    let each = all.chunks(1).filter_map(|kind| Some((kind[0].to_possible_value()?, kind)));
    let mut choices = vec![(PossibleValue::new("warn").help("Any warning"), all)];
    choices.extend(each.chain([(PossibleValue::new("never").help("No warning"), &[][..])]));
    PossibleValuesParser::new(choices.iter().map(|(value, _)| value.clone())).map(move |name| {
        let chosen = choices.iter().find(|(value, _)| value.get_name() == name);
        chosen.map_or(&[][..], |&(_, kinds)| kinds)
    })
}
