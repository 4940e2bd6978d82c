//! Generates answers, several side by side, each with its own key-value cache.

use std::time::Instant;

use anyhow::Result;
use luthier_models::Cache;
use luthier_prompts::TextStream;
use luthier_protocol::{Answer, Finish, Sampling};
use luthier_tensors::{
    random::{hash, uniform},
    with_bytes,
};

use crate::{
    beams::Beams,
    caller::Caller,
    model::Model,
    sampling::{penalise, sample},
};

/// The most tokens of a prompt that are read in one pass, which bounds its memory.
const PROMPT_RUN: usize = 512;

/// One way to go on from a prompt.
#[derive(Clone)]
pub struct Hypothesis<'a> {
    /// The prompt, then the answer so far.
    pub ids: Vec<u32>,
    pub cache: Cache,
    pub stream: TextStream<'a>,
    pub text: String,
    pub finish: Option<Finish>,
    /// In a beam search, the sum of its tokens' log-probabilities.
    pub score: f64,
}

/// What holds for every hypothesis at one step.
pub struct Step<'a> {
    pub model: &'a Model,
    pub sampling: &'a Sampling,
    /// From 1.
    pub number: usize,
    is_late: bool,
}

impl Step<'_> {
    /// The tokens that may not come yet.
    pub fn banned(&self) -> &[u32] {
        if self.number <= self.sampling.min_new_tokens { &self.model.format.stop_ids } else { &[] }
    }
}

impl<'a> Hypothesis<'a> {
    /// With `token` added. Its cache is left for the caller to supply.
    pub fn extended(&self, token: u32, step: &Step) -> Result<Self> {
        let (ids, stream, text) = ([&self.ids[..], &[token]].concat(), self.stream.clone(), self.text.clone());
        let mut next = Self { ids, cache: Cache::default(), stream, text, ..*self };
        let is_end = step.model.format.stop_ids.contains(&token);
        if !is_end {
            next.text += &next.stream.push(token)?;
        }
        if is_end || next.stream.met_stop_string() {
            next.finish = Some(Finish::Stop);
        } else if step.is_late
            || step.number == step.sampling.max_new_tokens
            || next.ids.len() >= step.model.decoder.config.context
        {
            next.finish = Some(Finish::Length);
        }
        if next.finish.is_some() {
            next.text += &next.stream.finish()?;
        }
        Ok(next)
    }
}

/// Each prompt has at least one token, and fewer than the model's context. `on_text` gets the text as it is settled.
pub fn generate(
    model: &Model,
    prompts: &[&[u32]],
    sampling: &Sampling,
    caller: &Caller,
    mut on_text: impl FnMut(&str),
) -> Result<Vec<Answer>> {
    let start = Instant::now();
    let stops =
        [sampling.stop.clone(), model.format.markers().map(|markers| markers.words()).unwrap_or_default()].concat();
    let begin = |prompt: &&[u32]| {
        let mut cache = Cache::default();
        // The last run is left to the loop below, unless there are others to keep in step with.
        let head_start =
            if prompts.len() == 1 { (prompt.len() - 1) / PROMPT_RUN * PROMPT_RUN } else { prompt.len() - 1 };
        for run in prompt[..head_start].chunks(PROMPT_RUN).take_while(|_| !caller.wants_stop()) {
            drop(model.logits(&[run], &[0], &mut [&mut cache]));
        }
        let (stream, seed) = (
            TextStream::new(&model.format, &stops),
            prompt.iter().fold(sampling.seed, |seed, &id| hash(&[seed, id.into()])),
        );
        let first = Hypothesis { ids: prompt.to_vec(), cache, stream, text: String::new(), finish: None, score: 0.0 };
        Beams { running: vec![first], finished: Vec::new(), seed }
    };
    let mut searches: Vec<_> = prompts.iter().map(begin).collect();

    for number in 1.. {
        let running = searches.iter_mut().flat_map(|search| &mut search.running);
        let (unread, mut caches): (Vec<_>, Vec<_>) =
            running.map(|Hypothesis { ids, cache, .. }| (&ids[cache.tokens()..], cache)).unzip();
        if unread.is_empty() || caller.wants_stop() {
            break;
        }
        let ends = unread.iter().scan(-1, |end, ids| {
            *end += ids.len() as i64;
            Some(*end)
        });
        let logits = model.logits(&unread, &ends.collect::<Vec<_>>(), &mut caches);
        let is_late = sampling.max_seconds.is_some_and(|most| start.elapsed().as_secs_f64() > most);
        let (step, mut logits) = (
            Step { model, sampling, number, is_late },
            with_bytes(&logits, |bytes| bytemuck::cast_slice(bytes).to_vec()),
        );
        let mut rows = logits.chunks_mut(model.decoder.config.vocabulary);
        for search in searches.iter_mut().filter(|search| !search.running.is_empty()) {
            let own = rows.by_ref().take(search.running.len()).collect();
            if sampling.beams > 1 {
                search.advance(own, &step)?
            } else {
                advance_alone(search, own, &step, &mut on_text)?
            }
        }
    }

    let answer = |(search, prompt): (Beams, &&[u32])| {
        let best = search.finished.into_iter().chain(search.running).next();
        let (text, finish, tokens) =
            best.map_or((String::new(), None, 0), |best| (best.text, best.finish, best.ids.len() - prompt.len()));
        if sampling.beams > 1 {
            on_text(&text);
        }
        Answer {
            text,
            finish: finish.unwrap_or(Finish::Cancelled),
            prompt_tokens: prompt.len(),
            tokens,
            seconds: start.elapsed().as_secs_f64(),
            outputs: Default::default(),
        }
    };
    Ok(searches.into_iter().zip(prompts).map(answer).collect())
}

fn advance_alone(
    search: &mut Beams,
    mut logits: Vec<&mut [f32]>,
    step: &Step,
    on_text: &mut impl FnMut(&str),
) -> Result<()> {
    let before = search.running.remove(0);
    penalise(logits[0], &before.ids, step.banned(), step.sampling);
    let next = before.extended(sample(logits[0], step.sampling, uniform(&[search.seed, step.number as u64]))?, step)?;
    if next.text.len() > before.text.len() {
        on_text(&next.text[before.text.len()..]);
    }
    if next.finish.is_some() {
        search.finished.push(next)
    } else {
        search.running.push(Hypothesis { cache: before.cache, ..next })
    }
    Ok(())
}
