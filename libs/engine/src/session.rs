//! A loaded model that answers requests until its caller leaves.

use std::{path::Path, rc::Rc};

use anyhow::{Result, anyhow, bail, ensure};
use luthier_arch::TensorLayout;
use luthier_models::{Cache, Decoder, Lora};
use luthier_prompts::{ChatFormat, FormatOptions, ensure_in_vocabulary};
use luthier_protocol::{BadInput, Event, Failure, LoadRequest, Request, Sampling};
use luthier_tables::Message;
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
    let hardware = Hardware::choose(&request.resources, request.precision).bad_input()?;
    let model = load(request, &hardware)?;
    emit(&Event::Loaded { device: hardware.device_name(), precision: hardware.precision });
    loop {
        let reply = catch(|| match caller.next_request()? {
            Request::Generate { messages, sampling } => answer(&model, &messages, &sampling, caller),
            Request::Logits { sequences, cached, output } => {
                write_logits(&model, &sequences, cached, &output).map(|()| Event::Written)
            }
            _ => bail!("a model is already loaded"),
        });
        emit(&reply.unwrap_or_else(|error| Event::Failed(Failure::from(&error))));
    }
}

fn load(request: &LoadRequest, hardware: &Hardware) -> Result<Model> {
    let (folders, placement) = (&request.model, hardware.placement);
    let base = BaseModel::open(&folders.base).bad_input()?;
    let adapter = folders.adapter.as_ref().map(|folder| Adapter::open(folder, &base)).transpose().bad_input()?;
    let values: usize = base.layout.tensors().iter().map(|tensor| tensor.elements()).sum();
    hardware
        .ensure_memory((values * placement.kind.elt_size_in_bytes()) as u64, "use a smaller model or another device")?;
    let own_format = folders.adapter.as_ref().filter(|folder| folder.join("tokenizer.json").exists());
    std::thread::scope(|scope| {
        let format = scope.spawn(|| ChatFormat::read(own_format.unwrap_or(&folders.base), &FormatOptions::default()));
        Ok(Model {
            decoder: Decoder::load(&base, placement, false)?.0,
            adapter: adapter.map(|adapter| Lora::load(&adapter, &base.layout, placement).map(Rc::new)).transpose()?,
            format: format.join().unwrap_or_else(|_| Err(anyhow!("cannot read the tokenizer"))).bad_input()?,
        })
    })
}

fn answer(model: &Model, messages: &[Message], sampling: &Sampling, caller: &Caller) -> Result<Event> {
    let prompt = || {
        sampling::check(sampling)?;
        let config = &model.decoder.config;
        let prompt =
            model.format.recent_prompt(messages, config.context - sampling.max_new_tokens.min(config.context / 2))?;
        ensure!(
            (1..config.context).contains(&prompt.len()),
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

fn write_logits(model: &Model, sequences: &[Vec<u32>], cached: bool, output: &Path) -> Result<()> {
    let (config, tokens) = (&model.decoder.config, sequences.concat());
    ensure!(
        !tokens.is_empty() && sequences.iter().all(|ids| (1..=config.context).contains(&ids.len())),
        "a sequence is empty or past the context"
    );
    ensure!(!cached || tokens.len() <= config.context, "the sequence is past the context");
    ensure_in_vocabulary(&tokens, config.vocabulary)?;
    let sequences: Vec<_> = sequences.iter().map(Vec::as_slice).collect();
    let every_place = |count: usize| (0..count as i64).collect::<Vec<_>>();
    let logits = if cached {
        let mut cache = Cache::default();
        let parts = sequences.iter().map(|part| model.logits(&[part], &every_place(part.len()), &mut [&mut cache]));
        Tensor::cat(&parts.collect::<Vec<_>>(), 0)
    } else {
        model.logits(&sequences, &every_place(tokens.len()), &mut [])
    };
    let layout = TensorLayout { name: "logits".into(), shape: vec![tokens.len(), config.vocabulary] };
    write_tensors(output, &[&layout], FloatType::Fp32, |_, out| Ok(with_bytes(&logits, |bytes| out.write_all(bytes))?))
}
