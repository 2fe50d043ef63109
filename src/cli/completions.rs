//! `iris completions`: a script that teaches a shell the command's words.

use std::io::{self, Write};
use std::process::ExitCode;

use clap::CommandFactory;
use clap_complete::Shell;

use super::{Cli, Outcome};

pub const EXAMPLES: &str = "\
Examples:
  iris completions bash > ~/.local/share/bash-completion/completions/iris
  iris completions zsh > ~/.zfunc/_iris
  iris completions fish > ~/.config/fish/completions/iris.fish";

#[derive(clap::Args)]
pub struct Args {
    /// The shell
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn run(Args { shell }: Args) -> Outcome {
    // The generator panics on a closed pipe, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "iris", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}
