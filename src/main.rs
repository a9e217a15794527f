//! The `motley` command.

/// Packets and staging copies come and go at gigabytes a second. glibc hands their pages back to the
/// system each time, which costs a fifth of a link's speed.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    motley::cli::main()
}
