//! `motley devices`.

use bytesize::ByteSize;

use super::console::{self, print, print_json};
use crate::error::Result;
use crate::gpu::{Adapter, DeviceInfo, UnseenCard};

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let devices: Vec<_> = Adapter::all()?.iter().map(|adapter| &adapter.info).collect();
    if args.json {
        print_json(&devices)?;
    } else {
        devices.into_iter().try_for_each(|info| print(description(info)))?;
    }
    warn_of_unseen_cards()
}

pub fn warn_of_unseen_cards() -> Result<()> {
    let seen: Vec<_> = Adapter::all()?.iter().map(|adapter| adapter.info.clone()).collect();
    UnseenCard::beside(&seen).iter().for_each(console::warn);
    Ok(())
}

fn description(info: &DeviceInfo) -> String {
    let DeviceInfo { index, name, backend, driver, .. } = info;
    let kind = format!("{:?}", info.kind).to_lowercase();
    let tiles: Vec<_> =
        info.cooperative_tiles.iter().map(|tile| format!("{tile}×{tile}")).collect();
    let matrices = match tiles.is_empty() {
        true => "no cooperative matrices".into(),
        false => format!("cooperative matrices {}", tiles.join(" and ")),
    };
    let memory = match info.memory_bytes.zip(info.budget()) {
        Some((bytes, budget)) => {
            let free = info.free_bytes.map(|free| format!(", {} free", ByteSize(free)));
            let free = free.unwrap_or_default();
            format!("{}{free}, {} for a job", ByteSize(bytes), ByteSize(budget))
        }
        None => "memory unknown".into(),
    };
    let mut text = format!("{index}  {name}\n   {kind}, {matrices}\n   {memory}\n");
    text += &format!("   {backend}, {driver}\n");
    let bus = (!info.bus.is_empty()).then(|| format!("PCI {}", info.bus));
    let uuid = info.uuid.as_ref().map(|uuid| format!("UUID {uuid}"));
    let ids: Vec<_> = bus.into_iter().chain(uuid).collect();
    if !ids.is_empty() {
        text += &format!("   {}\n", ids.join(", "));
    }
    text
}
