//! `motley join`.

use std::ffi::OsString;

use clap::ArgMatches;
use motley_transport::Ticket;

use super::flags::JoinFlags;
use crate::cluster::Agent;
use crate::config::JoinSettings;
use crate::error::{Error, Result};
use crate::stop::StopToken;

#[derive(clap::Args)]
pub struct Args {
    /// The job's ticket, or a file that holds it. By default MOTLEY_TICKET
    // A pasted ticket may have been broken into several words, which clap's error would repeat.
    #[arg(value_name = "TICKET")]
    ticket: Vec<String>,
    #[command(flatten)]
    flags: JoinFlags,
}

pub fn run(args: &Args, given: &ArgMatches) -> Result<()> {
    let mut settings = JoinSettings { ticket: args.ticket.concat(), ..JoinSettings::default() };
    args.flags.apply_to(&mut settings, given);
    Agent::new(settings).with_stop_token(StopToken::on_signals()).serve()
}

/// Refuses a ticket among the arguments of another command, whose error would repeat the secret.
pub fn refuse_misplaced_ticket(arguments: &[OsString]) -> Result<()> {
    let is_ticket =
        |word: &OsString| word.len() > 50 && word.to_string_lossy().starts_with(Ticket::PREFIX);
    let takes_none = |command: &OsString| command != "join" && command != "status";
    if arguments.get(1).is_some_and(takes_none) && arguments.iter().any(is_ticket) {
        return Err(Error::input("a ticket is only for `motley join` and `motley status`"));
    }
    Ok(())
}
