//! A loaded model that answers requests until its caller leaves.

use std::{path::Path, rc::Rc};

use anyhow::{Result, anyhow, bail, ensure};
use luthier_arch::{TaskHead, TensorLayout};
use luthier_models::{Lora, Network};
use luthier_prompts::{ChatFormat, FormatOptions, ensure_in_vocabulary};
use luthier_protocol::{Answer, BadInput, Event, Failure, Finish, LoadRequest, Request, Sampling};
use luthier_tables::{Message, Role};
use luthier_tensors::{catch, with_bytes};
use luthier_weights::{Adapter, BaseModel, FloatType, write_tensors};
use tch::Tensor;

use crate::{
    caller::{Caller, emit},
    generate::generate,
    hardware::Hardware,
    model::Model,
    sampling,
};

pub fn serve(request: &LoadRequest, caller: &Caller) -> Result<()> {
    let (base, adapter) = BaseModel::open_with_adapter(&request.model).bad_input()?;
    let hardware =
        Hardware::choose(&request.resources, request.precision, base.config.encoder.is_some()).bad_input()?;
    let model = load(request, &base, adapter, &hardware)?;
    emit(&Event::Loaded { device: hardware.device_name(), precision: hardware.precision });
    loop {
        let reply = catch(|| match caller.next_request()? {
            Request::Generate { messages, sampling } => match &model.network.config.task_head {
                Some(head) => predict(&model, head, &messages).bad_input(),
                None => answer(&model, &messages, &sampling, caller),
            },
            Request::Logits { sequences, sources, cached, output } => {
                write_logits(&model, &sequences, &sources, cached, &output).map(|()| Event::Written)
            }
            _ => bail!("a model is already loaded"),
        });
        emit(&reply.unwrap_or_else(|error| Event::Failed(Failure::from(&error))));
    }
}

fn load(request: &LoadRequest, base: &BaseModel, adapter: Option<Adapter>, hardware: &Hardware) -> Result<Model> {
    let (LoadRequest { model: folders, direction, .. }, placement) = (request, hardware.placement);
    if base.config.encoder.is_none() && *direction != Default::default() {
        return Err(anyhow!("languages and a prefix are for a model with an encoder; ask this one in the prompt"))
            .bad_input();
    }
    let bytes = |tensor: &&TensorLayout| {
        tensor.elements() * base.quantization_of(tensor).map_or(placement.kind.elt_size_in_bytes(), |_| 1)
    };
    hardware.ensure_memory(
        base.layout.tensors().iter().map(bytes).sum::<usize>() as u64,
        "use a smaller model or another device",
    )?;
    std::thread::scope(|scope| {
        let format = scope.spawn(|| {
            ChatFormat::read(folders, &FormatOptions { direction: Some(direction.clone()), ..FormatOptions::default() })
        });
        let network = Network::load(base, placement, &[])?.0;
        Ok(Model {
            rows_share_starts: true,
            adapter: adapter.map(|adapter| Lora::load(&adapter, &network).map(Rc::new)).transpose()?,
            network,
            format: format.join().unwrap_or_else(|_| Err(anyhow!("cannot read the tokenizer"))).bad_input()?,
        })
    })
}

/// The labels or numbers for the last prompt, or for a pair given as the last two messages.
fn predict(model: &Model, head: &TaskHead, messages: &[Message]) -> Result<Event> {
    let (start, asked) =
        (std::time::Instant::now(), messages.rsplit(|message| message.role != Role::User).next().unwrap_or_default());
    let ([text] | [.., text, _]) = asked else { bail!("there is no prompt") };
    let pair = asked.last().filter(|_| asked.len() > 1).map(|pair| pair.content.as_str());
    let ids = model.format.label_texts(&text.content, pair, model.network.config.context)?.sequences.remove(0).ids;
    let outputs = Vec::<f64>::try_from(model.logits(&[&ids], &[], &[ids.len() as i64 - 1], &mut []).view(-1))?;
    let (text, seconds) = (head.describe(&head.decide(&outputs)), start.elapsed().as_secs_f64());
    emit(&Event::Text { text: text.clone() });
    Ok(Event::Answered(Answer {
        text,
        finish: Finish::Stop,
        prompt_tokens: ids.len(),
        tokens: 0,
        seconds,
        outputs: head.labels.iter().cloned().zip(head.activate(&outputs)).collect(),
    }))
}

fn answer(model: &Model, messages: &[Message], sampling: &Sampling, caller: &Caller) -> Result<Event> {
    let prompt = || {
        sampling::check(sampling)?;
        let config = &model.network.config;
        let (prompt, room) = if model.format.translator.is_some() {
            ensure!(
                messages.iter().all(|message| message.role != Role::System),
                "a model with an encoder takes a prefix, and no system prompt"
            );
            (model.format.source(messages.last().map_or("", |last| &last.content))?, config.context)
        } else if model.format.continues_text() {
            (model.format.recent_prompt(messages, usize::MAX)?, usize::MAX)
        } else {
            (
                model
                    .format
                    .recent_prompt(messages, config.context - sampling.max_new_tokens.min(config.context / 2))?,
                config.context - 1,
            )
        };
        ensure!(!prompt.is_empty(), "the prompt is empty; give some text to go on from");
        ensure!(
            prompt.len() <= room,
            "the prompt has {} tokens, but the model's context is {}",
            prompt.len(),
            config.context
        );
        ensure_in_vocabulary(&prompt, config.vocabulary).map(|()| prompt)
    };
    let mut answers =
        generate(model, &[&prompt().bad_input()?], sampling, caller, |text| emit(&Event::Text { text: text.into() }))?;
    Ok(Event::Answered(answers.remove(0)))
}

fn write_logits(
    model: &Model,
    sequences: &[Vec<u32>],
    sources: &[Vec<u32>],
    cached: bool,
    output: &Path,
) -> Result<()> {
    let (config, tokens) = (&model.network.config, sequences.concat());
    ensure!(
        !tokens.is_empty() && sequences.iter().chain(sources).all(|ids| (1..=config.context).contains(&ids.len())),
        "a sequence is empty or past the context"
    );
    ensure!(!cached || tokens.len() <= config.context, "the sequence is past the context");
    let wanted = config.encoder.as_ref().map_or(0, |_| if cached { 1 } else { sequences.len() });
    ensure!(sources.len() == wanted, "expected {wanted} sources");
    ensure_in_vocabulary(&[&tokens[..], &sources.concat()].concat(), config.vocabulary)?;
    let [sequences, sources] = [sequences, sources].map(|all| all.iter().map(Vec::as_slice).collect::<Vec<_>>());
    let every_place = |count: usize| (0..count as i64).collect::<Vec<_>>();
    let logits = if cached {
        let mut cache = model.read_sources(&sources).pop().unwrap_or_default();
        let parts =
            sequences.iter().map(|part| model.logits(&[part], &[], &every_place(part.len()), &mut [&mut cache]));
        Tensor::cat(&parts.collect::<Vec<_>>(), 0)
    } else {
        model.logits(&sequences, &sources, &every_place(tokens.len()), &mut [])
    };
    let layout = TensorLayout { name: "logits".into(), shape: vec![tokens.len(), logits.size()[1] as usize] };
    write_tensors(output, &[&layout], FloatType::Fp32, |_, out| Ok(with_bytes(&logits, |bytes| out.write_all(bytes))?))
}
