//! Generates answers, several side by side, each with its own key-value cache.

use std::time::Instant;

use anyhow::Result;
use luthier_models::Cache;
use luthier_prompts::TextStream;
use luthier_protocol::{Answer, Finish, Sampling};
use luthier_tensors::{random::uniform, with_bytes};

use crate::{caller::Caller, model::Model, sampling::sample};

/// The most tokens of a prompt that are read in one pass, which bounds its memory.
const PROMPT_RUN: usize = 512;

struct Generation<'a> {
    prompt_tokens: usize,
    /// The prompt, then the answer so far.
    ids: Vec<u32>,
    cache: Cache,
    stream: TextStream<'a>,
    text: String,
    finish: Option<Finish>,
}

/// Each prompt has at least one token, and fewer than the model's context. `on_text` gets the text as it comes.
pub fn generate(
    model: &Model,
    prompts: &[&[u32]],
    sampling: &Sampling,
    caller: &Caller,
    mut on_text: impl FnMut(&str),
) -> Result<Vec<Answer>> {
    let (start, config) = (Instant::now(), &model.decoder.config);
    let begin = |prompt: &&[u32]| {
        let mut cache = Cache::default();
        // The last run is left to the loop below, unless there are others to keep in step with.
        let head_start =
            if prompts.len() == 1 { (prompt.len() - 1) / PROMPT_RUN * PROMPT_RUN } else { prompt.len() - 1 };
        for run in prompt[..head_start].chunks(PROMPT_RUN).take_while(|_| !caller.wants_stop()) {
            drop(model.logits(&[run], &[0], &mut [&mut cache]));
        }
        let stream = TextStream::new(&model.format, &sampling.stop);
        Generation {
            prompt_tokens: prompt.len(),
            ids: prompt.to_vec(),
            cache,
            stream,
            text: String::new(),
            finish: None,
        }
    };
    let mut generations: Vec<_> = prompts.iter().map(begin).collect();

    for step in 1.. {
        let mut active: Vec<_> = generations.iter_mut().filter(|generation| generation.finish.is_none()).collect();
        if active.is_empty() || caller.wants_stop() {
            break;
        }
        let (unread, mut caches): (Vec<_>, Vec<_>) =
            active.iter_mut().map(|Generation { ids, cache, .. }| (&ids[cache.tokens()..], cache)).unzip();
        let ends = unread.iter().scan(-1, |end, ids| {
            *end += ids.len() as i64;
            Some(*end)
        });
        let logits = model.logits(&unread, &ends.collect::<Vec<_>>(), &mut caches);
        let draw = uniform(&[sampling.seed, step as u64]);
        let tokens = with_bytes(&logits, |bytes| {
            bytemuck::cast_slice(bytes)
                .chunks(config.vocabulary)
                .map(|row| sample(row, sampling, draw))
                .collect::<Result<Vec<_>>>()
        })?;

        for (generation, token) in active.into_iter().zip(tokens) {
            generation.ids.push(token);
            let is_end = model.format.stop_ids.contains(&token);
            let mut text = if is_end { String::new() } else { generation.stream.push(token)? };
            if is_end || generation.stream.met_stop_string() {
                generation.finish = Some(Finish::Stop);
            } else if step == sampling.max_new_tokens || generation.ids.len() >= config.context {
                generation.finish = Some(Finish::Length);
            }
            if generation.finish.is_some() {
                text += &generation.stream.finish()?;
            }
            if !text.is_empty() {
                on_text(&text);
                generation.text += &text;
            }
        }
    }

    let answer = |Generation { prompt_tokens, ids, text, finish, .. }| Answer {
        text,
        finish: finish.unwrap_or(Finish::Cancelled),
        prompt_tokens,
        tokens: ids.len() - prompt_tokens,
        seconds: start.elapsed().as_secs_f64(),
    };
    Ok(generations.into_iter().map(answer).collect())
}
