//! `iris completions`: prints a shell's completion script.

use std::io::{self, Write};

use clap::CommandFactory;
use clap_complete::Shell;

use super::{Command, Result};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  iris completions bash > ~/.local/share/bash-completion/completions/iris
  iris completions zsh > ~/.zfunc/_iris
  iris completions fish > ~/.config/fish/completions/iris.fish")]
pub struct Args {
    /// The shell
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn run(Args { shell }: Args) -> Result {
    // The generator panics on a closed pipe, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "iris", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
