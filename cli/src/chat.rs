//! `luthier chat`

use std::{
    hash::{BuildHasher, RandomState},
    io::{self, IsTerminal, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::Result;
use clap::Args;
use luthier_fetch::Need;
use luthier_protocol::{Answer, BadInput, Event, Failure, Fault, Finish, LoadRequest, Request, RunFolder, Sampling};
use luthier_recipe::{DeviceChoice, Direction, Precision, Resources};
use luthier_tables::{Message, Role};
use rustyline::{Behavior, Config, DefaultEditor, error::ReadlineError};

use crate::{INTERRUPTED, engine::Engine, models, progress::log};

const HELP: &str = "Type or paste a message. /clear starts again, Ctrl-C cuts an answer short, and /exit leaves.";

#[derive(Args)]
pub struct Arguments {
    /// A run, an export, a Transformers folder or a Hub id
    #[arg(value_name = "RUN_OR_MODEL")]
    model: PathBuf,
    /// Answer this and exit; without it, each line of input is a message
    #[arg(long, allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The second text, for a classifier or a regression that was trained on pairs
    #[arg(long, requires = "prompt", allow_hyphen_values = true)]
    pair: Option<String>,
    /// A system prompt, in place of the model's default
    #[arg(long, allow_hyphen_values = true)]
    system: Option<String>,
    /// For a model with an encoder, the language to translate from [default: the run's]
    #[arg(long, value_name = "CODE")]
    source_language: Option<String>,
    /// The language to translate into [default: the run's]
    #[arg(long, value_name = "CODE")]
    target_language: Option<String>,
    /// For a model with an encoder, the text before each prompt, such as "summarize: " [default: the run's]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prefix: Option<String>,
    /// The most tokens in an answer
    #[arg(long, default_value_t = Sampling::default().max_new_tokens)]
    max_new_tokens: usize,
    /// 0 takes the likeliest token [default: 0, or 1 with --top-k or --top-p]
    #[arg(long, value_parser = finite)]
    temperature: Option<f64>,
    /// Sample among the K likeliest tokens
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Sample among the likeliest tokens that together reach probability P
    #[arg(long, value_name = "P", value_parser = finite)]
    top_p: Option<f64>,
    /// Search this many ways at once, and print the best at the end
    #[arg(long, default_value_t = 1, value_name = "N")]
    beams: usize,
    /// Above 1, tokens that have come already become less likely
    #[arg(long, default_value_t = 1.0, value_parser = finite, value_name = "X")]
    repetition_penalty: f64,
    /// End the answer before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Makes sampling repeatable
    #[arg(long)]
    seed: Option<u64>,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// auto, fp32, bf16 or fp16 [default: the run's, or auto]
    #[arg(long, value_parser = |text: &str| serde_json::from_value::<Precision>(text.into()))]
    precision: Option<Precision>,
}

fn finite(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite()).ok_or("expected a number")
}

pub fn run(arguments: Arguments, json: bool) -> Result<ExitCode> {
    let Arguments {
        model,
        prompt,
        pair,
        beams,
        repetition_penalty,
        system,
        source_language,
        target_language,
        prefix,
        max_new_tokens,
        temperature,
        top_k,
        top_p,
        stop,
        seed,
        device,
        precision,
    } = arguments;
    let engine = Engine::start()?;
    let trained_precision = RunFolder::new(&model).recipe().bad_input()?.map(|recipe| recipe.training.precision);
    let precision = precision.or(trained_precision).unwrap_or_default();
    engine.send(&Request::Load(LoadRequest {
        model: models::find(&model, Need::Weights).bad_input()?.folders,
        precision,
        resources: Resources { device, ..Resources::default() },
        direction: Direction { source_language, target_language, prefix },
    }));
    let temperature = temperature.unwrap_or(if top_k.is_some() || top_p.is_some() { 1.0 } else { 0.0 });
    let sampling = Sampling {
        max_new_tokens,
        temperature,
        top_k,
        top_p,
        stop,
        seed: seed.unwrap_or_else(|| RandomState::new().hash_one(0)),
        beams,
        repetition_penalty,
        ..Sampling::default()
    };
    let mut chat = Chat {
        engine,
        sampling,
        messages: system.map(|text| Message::new(Role::System, text)).into_iter().collect(),
        json,
    };
    while !matches!(chat.engine.next_event()?, Event::Loaded { .. }) {}

    let Some(prompt) = prompt else { return chat.talk().map(|()| ExitCode::SUCCESS) };
    chat.messages.extend(pair.is_some().then(|| Message::new(Role::User, &prompt)));
    Ok(if chat.answer(pair.unwrap_or(prompt))?.finish == Finish::Cancelled {
        INTERRUPTED.into()
    } else {
        ExitCode::SUCCESS
    })
}

struct Chat {
    engine: Engine,
    sampling: Sampling,
    messages: Vec<Message>,
    json: bool,
}

impl Chat {
    fn talk(&mut self) -> Result<()> {
        let (is_person, opening) = (io::stdin().is_terminal(), self.messages.len());
        if is_person {
            log(HELP);
        }
        // The editor draws on the terminal itself, so that standard output holds only answers.
        let settings = Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true).build();
        let mut editor = is_person.then(|| DefaultEditor::with_config(settings)).transpose()?;
        loop {
            let line = match editor.as_mut().map(|editor| editor.readline("> ")) {
                None => io::stdin().lines().next().transpose()?,
                Some(Err(ReadlineError::Eof | ReadlineError::Interrupted)) => None,
                Some(typed) => Some(typed?),
            };
            let Some(line) = line else { return Ok(()) };
            match line.trim() {
                "" => {}
                "/clear" => self.messages.truncate(opening),
                "/exit" | "/quit" => return Ok(()),
                "/help" => log(HELP),
                _ => match self.answer(line) {
                    Err(error) if is_person && Failure::from(&error).fault == Fault::Input => {
                        log(&format!("error: {error:#}"))
                    }
                    result => drop(result?),
                },
            }
        }
    }

    fn answer(&mut self, prompt: String) -> Result<Answer> {
        let mut messages = self.messages.clone();
        messages.push(Message::new(Role::User, prompt));
        self.engine.send(&Request::Generate { messages: messages.clone(), sampling: self.sampling.clone() });
        self.sampling.seed = self.sampling.seed.wrapping_add(1);
        let mut out = io::stdout();
        let answer = loop {
            match self.engine.next_event()? {
                Event::Text { text } if !self.json => out.write_all(text.as_bytes()).and_then(|()| out.flush())?,
                Event::Answered(answer) => break answer,
                _ => {}
            }
        };
        writeln!(out, "{}", if self.json { serde_json::to_string(&answer)? } else { String::new() })?;
        if answer.finish == Finish::Length && !self.json {
            log(&format!("(cut off after {} tokens, by --max-new-tokens or the model's context)", answer.tokens));
        }
        messages.push(Message::new(Role::Assistant, &answer.text));
        self.messages = messages;
        Ok(answer)
    }
}
