//! Tickets in files and on command lines. No message here may hold any part of one.

use std::ffi::OsString;
use std::io::{IsTerminal, Write};
use std::path::Path;

use motley_transport::Ticket;

use crate::error::{Error, Result};
use crate::{console, durable, text_file};

/// Its name in a run folder.
pub const TICKET: &str = "ticket";

pub fn read(file: &Path) -> Result<Ticket> {
    parse(&text_file::read(file)?).map_err(|error| error.within(file.display()))
}

fn parse(text: &str) -> Result<Ticket> {
    let advice = format!("Copy all of it, from `{}` on, or the file `{TICKET}`", Ticket::PREFIX);
    text.parse().map_err(|error| Error::input(format!("{error}. {advice}")))
}

/// From the argument of `motley join`, or else from the environment.
pub fn given(argument: &str) -> Result<Ticket> {
    let variable = std::env::var("MOTLEY_TICKET").ok().filter(|text| !text.is_empty());
    let Some(text) = Some(argument).filter(|text| !text.is_empty()).or(variable.as_deref()) else {
        return Err(Error::input(
            "there is no ticket: give it or its file, or set MOTLEY_TICKET. `motley train --hosts N` makes one",
        ));
    };
    let path = Path::new(text);
    let could_be_secret = text.split(['/', '\\', '.']).any(|word| word.len() > 40);
    match path.metadata() {
        Ok(folder) if folder.is_dir() => read(&path.join(TICKET)),
        Err(_) if text.trim_start().starts_with(Ticket::PREFIX) || could_be_secret => parse(text),
        _ => read(path),
    }
}

/// Refuses a ticket among the arguments of another command, whose error would repeat it.
pub fn refuse_misplaced(arguments: &[OsString]) -> Result<()> {
    let is_ticket =
        |word: &OsString| word.len() > 50 && word.to_string_lossy().starts_with(Ticket::PREFIX);
    match arguments.get(1).is_some_and(|command| command != "join")
        && arguments.iter().any(is_ticket)
    {
        true => Err(Error::input("a ticket is only for `motley join`")),
        false => Ok(()),
    }
}

/// Writes it where only its owner can read it, and says how to use it.
pub fn publish(ticket: &Ticket, file: &Path) -> Result<()> {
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
    let file = file.display();
    console::note(match std::io::stderr().is_terminal() {
        true => format!(
            "On each other host, run this. It is secret, and also in {file}:\n\n  motley join {text}\n"
        ),
        false => format!("Copy {file} to each other host, and there run: motley join {TICKET}"),
    });
    Ok(())
}
