//! Tickets and secrets, as users give them and as runs store them. No message here may hold any part of one.

use std::io::Write;
use std::path::Path;

use motley_transport::{Secret, Ticket};

use crate::config::HostSettings;
use crate::error::{Error, Result};
use crate::events::{self, Event, Warning};
use crate::setting::HOSTS;
use crate::{durable, text_file};

/// The name of the ticket in a run's folder.
pub const TICKET: &str = "ticket";
/// A shorter secret could be found by trying them all.
const SAFE_SECRET_CHARS: usize = 16;

pub fn read(file: &Path) -> Result<Ticket> {
    parse(&text_file::read(file)?).map_err(|error| error.within(file.display()))
}

fn parse(text: &str) -> Result<Ticket> {
    let advice = format!("Copy all of it, from `{}` on, or the file `{TICKET}`", Ticket::PREFIX);
    text.parse().map_err(|error| Error::input(format!("{error}. {advice}")))
}

/// The ticket that `argument` is or names, or if that is empty the one in the environment.
pub fn given(argument: &str) -> Result<Ticket> {
    let variable = std::env::var("MOTLEY_TICKET").ok().filter(|text| !text.is_empty());
    let Some(text) = Some(argument).filter(|text| !text.is_empty()).or(variable.as_deref()) else {
        return Err(Error::input(format!(
            "there is no ticket: give it or its file, or set MOTLEY_TICKET. A run with {HOSTS} makes one"
        )));
    };
    let path = Path::new(text);
    // A damaged ticket must not be taken for a path, since that error would repeat it.
    let could_be_secret = text.split(['/', '\\', '.']).any(|word| word.len() > 40);
    match path.metadata() {
        Ok(folder) if folder.is_dir() => read(&path.join(TICKET)),
        Err(_) if text.trim_start().starts_with(Ticket::PREFIX) || could_be_secret => parse(text),
        _ => read(path),
    }
}

/// Writes the ticket where only its owner can read it.
pub fn write(ticket: &Ticket, file: &Path) -> Result<()> {
    let text = ticket.reveal();
    // A temporary file has mode 0600 from its first moment.
    let write = || -> std::io::Result<()> {
        let folder = file.with_file_name(".");
        let mut new = tempfile::Builder::new().prefix(durable::STAGING).tempfile_in(&folder)?;
        writeln!(new, "{text}")?;
        new.as_file().sync_all()?;
        new.persist(file)?;
        durable::sync_folder(&folder)
    };
    write().map_err(|cause| Error::writing(file, cause))?;
    events::emit(Event::TicketWritten { file: file.into() });
    Ok(())
}

/// The secret that the user has chosen for the run, if any.
pub fn given_secret(settings: &HostSettings) -> Result<Option<Secret>> {
    let phrase = match (&settings.secret_file, std::env::var_os("MOTLEY_SECRET")) {
        (Some(file), _) => text_file::read(file)?,
        (None, Some(phrase)) if !phrase.is_empty() => phrase.to_string_lossy().into_owned(),
        (None, _) => return Ok(None),
    };
    let phrase = phrase.trim();
    if phrase.is_empty() {
        return Err(Error::input(
            "the job's secret is blank. Make one with `openssl rand -hex 32`",
        ));
    }
    if phrase.chars().count() < SAFE_SECRET_CHARS {
        events::warn(Warning::WeakSecret);
    }
    Ok(Some(Secret::from_phrase(phrase)))
}
