//! The `motley` command.

fn main() -> std::process::ExitCode {
    motley::cli::main()
}
