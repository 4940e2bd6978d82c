//! `luthier`: the command line. Results go to standard output; progress and logs go to standard error.

mod chat;
mod data;
mod engine;
mod evaluate;
mod export;
mod import_config;
mod import_run;
mod models;
mod output;
mod package;
mod progress;
mod publish;
mod remote;
mod script;
mod serve;
mod sweep;
mod train;
mod up;
mod weights;

use std::{io::ErrorKind, process::ExitCode};

use clap::{Parser, Subcommand};
use luthier_protocol::{Failure, Fault};

/// The status of a process that Ctrl-C ended.
const INTERRUPTED: u8 = 130;
const BAD_INPUT: u8 = 2;

/// Train, chat with and export language models, here or on a server (LUTHIER_URL and LUTHIER_API_KEY).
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
    /// Score a run or a model on any data
    Evaluate(evaluate::Arguments),
    /// Train a recipe with many settings, and rank the runs; the same command resumes
    Sweep(sweep::Arguments),
    /// Print an H2O LLM Studio cfg.yaml as a recipe
    ImportConfig(import_config::Arguments),
    /// Make a finished run of an H2O LLM Studio experiment's folder
    ImportRun(import_run::Arguments),
    /// Stream an answer from a run or a model, or talk with it
    Chat(chat::Arguments),
    /// Write a run's model for Transformers, PEFT or llama.cpp; its predictions or logs; or its training as Python
    Export(export::Arguments),
    /// Send a run's model, or any other files, to the Hugging Face Hub
    Publish(publish::Arguments),
    /// Turn a PyTorch checkpoint into safetensors, without running its pickle
    Convert(weights::Convert),
    /// Rescale a LoRA file, or strip its text encoders
    #[command(subcommand)]
    Lora(weights::Lora),
    /// Print the tensors and metadata of a safetensors, PyTorch or GGUF file
    Inspect { file: std::path::PathBuf },
    /// Turn training checkpoints into torch.package archives
    Package(package::Arguments),
    /// Look at data as Luthier reads it
    #[command(subcommand)]
    Data(data::Command),
    /// Run the whole platform on this machine
    Up(up::Arguments),
    #[command(flatten)]
    Remote(remote::Command),
    /// Run one service
    #[command(subcommand)]
    Serve(serve::Service),
    /// Print the API's OpenAPI document
    Openapi,
}

fn main() -> ExitCode {
    let Cli { command, json } = Cli::parse();
    let result = match command {
        Command::Train(arguments) => train::run(arguments, json),
        Command::Evaluate(arguments) => evaluate::run(arguments, json),
        Command::Sweep(arguments) => sweep::run(&arguments, json),
        Command::ImportConfig(arguments) => import_config::run(&arguments, json).map(|()| ExitCode::SUCCESS),
        Command::Chat(arguments) => chat::run(arguments, json),
        Command::Export(arguments) => export::run(&arguments, json).map(|()| ExitCode::SUCCESS),
        Command::ImportRun(arguments) => import_run::run(&arguments, json).map(|()| ExitCode::SUCCESS),
        Command::Publish(arguments) => publish::run(arguments, json).map(|()| ExitCode::SUCCESS),
        Command::Convert(arguments) => weights::convert(arguments, json).map(|()| ExitCode::SUCCESS),
        Command::Lora(command) => weights::lora(command, json).map(|()| ExitCode::SUCCESS),
        Command::Inspect { file } => weights::inspect(&file, json).map(|()| ExitCode::SUCCESS),
        Command::Package(arguments) => package::run(&arguments, json),
        Command::Data(command) => data::run(command, json).map(|()| ExitCode::SUCCESS),
        Command::Up(arguments) => block_on(up::run(arguments, json)).map(|()| ExitCode::SUCCESS),
        Command::Remote(command) => block_on(remote::run(command, json)),
        Command::Serve(service) => serve::run(service).map(|()| ExitCode::SUCCESS),
        Command::Openapi => serve::print_document().map(|()| ExitCode::SUCCESS),
    };
    result.unwrap_or_else(|error| {
        // The reader of standard output has seen enough, as with `| head`.
        if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        let Failure { message, fault } = Failure::from(&error);
        progress::log(&format!("error: {message}"));
        progress::clear();
        exit_code_of(fault)
    })
}

fn exit_code_of(fault: Fault) -> ExitCode {
    match fault {
        _ if output::is_interrupted() => INTERRUPTED.into(),
        Fault::Input => BAD_INPUT.into(),
        _ => ExitCode::FAILURE,
    }
}

fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}
