//! Generates answers, several side by side, each with its own key-value cache.

use std::time::Instant;

use anyhow::Result;
use luthier_arch::random::{hash, uniform};
use luthier_models::Cache;
use luthier_prompts::TextStream;
use luthier_protocol::{Answer, Finish, Sampling};
use luthier_tensors::with_bytes;

use crate::{
    beams::Beams,
    caller::Caller,
    model::Model,
    sampling::{penalise, sample},
};

/// The most tokens of a prompt that are read in one pass, which bounds its memory.
const PROMPT_RUN: usize = 512;
/// The same for the sources that an encoder reads together.
const SOURCE_RUN: usize = 2048;

/// One way to go on from a prompt.
#[derive(Clone)]
pub struct Hypothesis<'a> {
    /// The prompt or the decoder's start, then the answer so far.
    pub ids: Vec<u32>,
    /// How many of them have slid out of the context.
    pub forgotten: usize,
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
    /// Changes the scores of what follows `ids`, as the settings and the model ask.
    pub fn constrain(&self, scores: &mut [f32], ids: &[u32]) {
        let (format, is_early) = (&self.model.format, self.number <= self.sampling.min_new_tokens);
        let banned = format
            .translator
            .iter()
            .flat_map(|translator| &translator.banned)
            .chain(format.stop_ids.iter().filter(|_| is_early));
        penalise(scores, ids, &banned.copied().collect::<Vec<_>>(), self.sampling);
        if let Some(forced) =
            format.translator.as_ref().and_then(|translator| translator.forced).filter(|_| self.number == 1)
        {
            scores.fill(f32::NEG_INFINITY);
            scores[forced as usize] = 0.0;
        }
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
            || (next.ids.len() >= step.model.network.config.context && !step.model.format.continues_text())
        {
            next.finish = Some(Finish::Length);
        }
        if next.finish.is_some() {
            next.text += &next.stream.finish()?;
        }
        Ok(next)
    }

    /// The tokens that its cache lacks. Past the context, it starts again from most of the recent ones.
    fn unread(&mut self, context: usize) -> (&[u32], &mut Cache) {
        if self.ids.len() - self.forgotten > context {
            (self.forgotten, self.cache) = (self.ids.len() - context * 3 / 4, Cache::default());
        }
        (&self.ids[self.forgotten + self.cache.tokens()..], &mut self.cache)
    }
}

/// For each prompt, the ids that the decoder goes on from, and a cache that has read all that it can of them.
fn read_prompts(model: &Model, prompts: &[&[u32]], caller: &Caller) -> Vec<(Vec<u32>, Cache)> {
    if let Some(translator) = &model.format.translator {
        let longest = prompts.iter().map(|prompt| prompt.len()).max().unwrap_or(1);
        let caches = prompts.chunks((SOURCE_RUN / longest).max(1)).flat_map(|sources| model.read_sources(sources));
        return caches.map(|cache| (vec![translator.start], cache)).collect();
    }
    let read = |prompt: &&[u32]| {
        let (mut cache, prompt) =
            (Cache::default(), &prompt[prompt.len().saturating_sub(model.network.config.context)..]);
        // The last run is left to the first step, unless there are others to keep in step with.
        let head_start =
            if prompts.len() == 1 { (prompt.len() - 1) / PROMPT_RUN * PROMPT_RUN } else { prompt.len() - 1 };
        for run in prompt[..head_start].chunks(PROMPT_RUN).take_while(|_| !caller.wants_stop()) {
            drop(model.logits(&[run], &[], &[0], &mut [&mut cache]));
        }
        (prompt.to_vec(), cache)
    };
    prompts.iter().map(read).collect()
}

/// Each prompt has at least one token, and fits the model unless that continues text. `on_text` gets the text as it is settled.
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
    let begin = |((ids, cache), prompt): ((Vec<u32>, Cache), &&[u32])| {
        let (stream, seed) = (
            TextStream::new(&model.format, &stops),
            prompt.iter().fold(sampling.seed, |seed, &id| hash(&[seed, id.into()])),
        );
        let given = ids.len();
        let first = Hypothesis { ids, forgotten: 0, cache, stream, text: String::new(), finish: None, score: 0.0 };
        (Beams { running: vec![first], finished: Vec::new(), seed }, given)
    };
    let (mut searches, given): (Vec<_>, Vec<_>) =
        read_prompts(model, prompts, caller).into_iter().zip(prompts).map(begin).unzip();

    for number in 1.. {
        let running = searches.iter_mut().flat_map(|search| &mut search.running);
        let (unread, mut caches): (Vec<_>, Vec<_>) =
            running.map(|hypothesis| hypothesis.unread(model.network.config.context)).unzip();
        if unread.is_empty() || caller.wants_stop() {
            break;
        }
        let ends = unread.iter().scan(-1, |end, ids| {
            *end += ids.len() as i64;
            Some(*end)
        });
        let logits = model.logits(&unread, &[], &ends.collect::<Vec<_>>(), &mut caches);
        let is_late = sampling.max_seconds.is_some_and(|most| start.elapsed().as_secs_f64() > most);
        let (step, mut logits) = (
            Step { model, sampling, number, is_late },
            with_bytes(&logits, |bytes| bytemuck::cast_slice(bytes).to_vec()),
        );
        let mut rows = logits.chunks_mut(model.network.config.vocabulary);
        for search in searches.iter_mut().filter(|search| !search.running.is_empty()) {
            let own = rows.by_ref().take(search.running.len()).collect();
            if sampling.beams > 1 {
                search.advance(own, &step)?
            } else {
                advance_alone(search, own, &step, &mut on_text)?
            }
        }
    }

    let answer = |((search, given), prompt): ((Beams, usize), &&[u32])| {
        let best = search.finished.into_iter().chain(search.running).next();
        let (text, finish, tokens) =
            best.map_or((String::new(), None, 0), |best| (best.text, best.finish, best.ids.len() - given));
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
    Ok(searches.into_iter().zip(given).zip(prompts).map(answer).collect())
}

fn advance_alone(
    search: &mut Beams,
    mut logits: Vec<&mut [f32]>,
    step: &Step,
    on_text: &mut impl FnMut(&str),
) -> Result<()> {
    let before = search.running.remove(0);
    step.constrain(logits[0], &before.ids);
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
