//! `luthier`: the command line. Results go to standard output; progress and logs go to standard error.

mod chat;
mod data;
mod engine;
mod export;
mod models;
mod progress;
mod train;

use std::{io::ErrorKind, process::ExitCode};

use clap::{Parser, Subcommand};
use luthier_protocol::Failure;

/// The status of a process that Ctrl-C ended.
const INTERRUPTED: u8 = 130;
const BAD_INPUT: u8 = 2;

/// Train, chat with and export language models.
#[derive(Parser)]
#[command(name = "luthier", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print results as JSON, for scripts
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Train a model from a recipe; the same command resumes an interrupted run
    Train(train::Arguments),
    /// Stream an answer from a run or a model, or talk with it
    Chat(chat::Arguments),
    /// Write a run's model as a folder that Transformers or PEFT loads
    Export(export::Arguments),
    /// Look at data as Luthier reads it
    #[command(subcommand)]
    Data(data::Command),
}

fn main() -> ExitCode {
    let Cli { command, json } = Cli::parse();
    let result = match command {
        Command::Train(arguments) => train::run(arguments, json),
        Command::Chat(arguments) => chat::run(arguments, json),
        Command::Export(arguments) => export::run(&arguments, json).map(|()| ExitCode::SUCCESS),
        Command::Data(command) => data::run(command, json).map(|()| ExitCode::SUCCESS),
    };
    result.unwrap_or_else(|error| {
        // The reader of standard output has seen enough, as with `| head`.
        if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        let Failure { message, bad_input } = Failure::from(&error);
        progress::log(&format!("error: {message}"));
        if bad_input { BAD_INPUT.into() } else { ExitCode::FAILURE }
    })
}
