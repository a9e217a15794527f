//! `motley devices`.

use bytesize::ByteSize;

use super::{print, print_json};
use crate::error::Result;
use crate::gpu::Adapter;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let devices: Vec<_> = Adapter::all()?.iter().map(|adapter| &adapter.info).collect();
    if args.json {
        return print_json(&devices);
    }
    devices.into_iter().try_for_each(|info| {
        let tiles: Vec<_> =
            info.cooperative_tiles.iter().map(|tile| format!("{tile}×{tile}")).collect();
        print(format_args!(
            "{}  {}\n   {}, {}, {}\n   {}, {}\n",
            info.index,
            info.name,
            format!("{:?}", info.kind).to_lowercase(),
            info.memory_bytes.map_or("memory unknown".into(), |bytes| ByteSize(bytes).to_string()),
            if tiles.is_empty() {
                "no cooperative matrices".into()
            } else {
                format!("cooperative matrices {}", tiles.join(" and "))
            },
            info.backend,
            info.driver,
        ))
    })
}
