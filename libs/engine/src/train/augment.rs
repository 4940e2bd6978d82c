//! Changes to a training row's tokens, each a function of the row's seed or its epoch.

use anyhow::Result;
use luthier_arch::random::{hash, hash_name, uniform};
use luthier_prompts::{ChatFormat, Details, Example, Sequence};
use luthier_tables::{Message, Role, Sample};

use super::job::Job;

pub fn augmented(job: &Job, format: &ChatFormat, row: usize, epoch: usize, seed: u64) -> Result<Example> {
    let (settings, mut example) = (&job.recipe.augmentation, job.train.get(row)?);
    if epoch > 0
        && format.continues_text()
        && let Some(sequel) = job.train.sequel(row, &example)?
    {
        // Each later epoch cuts a long text at other places, so that the model does not learn its rows by heart.
        let (own, shift) = (
            &example.sequences[0].ids,
            hash(&[job.recipe.training.seed, hash_name("shift"), epoch as u64]) as usize % job.labelling.max_length,
        );
        let ids = own.iter().chain(&sequel.sequences[0].ids[1..]).skip(shift).take(own.len());
        example.sequences[0] = Sequence::learned_after_first(ids.copied().collect());
    }
    if settings.changes_turns() {
        // A template may refuse the new turns, as it would a second system prompt; the row then stays as it was.
        example = format
            .example(&with_other_parents(job, &example, seed)?, &job.labelling)
            .map_or(example, |(changed, _)| changed);
    }
    if settings.token_mask > 0.0 {
        example.sequences.iter_mut().for_each(|sequence| hide_tokens(sequence, settings.token_mask, seed));
    }
    Ok(example)
}

fn with_other_parents(job: &Job, example: &Example, seed: u64) -> Result<Sample> {
    let (settings, mut sample) = (&job.recipe.augmentation, serde_json::from_str::<Details>(&example.details)?.sample);
    let is_preference = matches!(sample, Sample::Preference { .. });
    let (Sample::Chat(conversation) | Sample::Preference { prompt: conversation, .. }) = &mut sample else {
        return Ok(sample);
    };
    let (system, mut parents) = turns(&conversation.messages);
    let last = parents.pop().unwrap_or_default();
    let mut draws = (0..).map(|turn| uniform(&[seed, hash_name("skip"), turn]));
    parents.retain(|_| draws.next() >= Some(settings.skip_parent));
    if uniform(&[seed, hash_name("replace")]) < settings.random_parent {
        let other = job.train.get((hash(&[seed, hash_name("parent")]) % job.train.count() as u64) as usize)?;
        let messages = match serde_json::from_str::<Details>(&other.details)?.sample {
            Sample::Preference { prompt, chosen, .. } => [prompt.messages, chosen].concat(),
            Sample::Chat(other) => other.messages,
            _ => Vec::new(),
        };
        let mut turn = turns(&messages).1.pop().unwrap_or_default();
        turn.iter_mut().filter(|_| is_preference).for_each(Message::mask);
        parents.splice(..parents.len().min(1), [turn]);
    }
    conversation.messages = [system, parents.concat(), last].concat();
    Ok(sample)
}

/// The system prompt, and each prompt with all that follows it.
fn turns(messages: &[Message]) -> (Vec<Message>, Vec<Vec<Message>>) {
    let (system, rest) = messages.split_at(messages.iter().take_while(|message| message.role == Role::System).count());
    (
        system.into(),
        rest.chunk_by(|before, next| next.role != Role::User || before.role == Role::User).map(Into::into).collect(),
    )
}

/// A hidden token is neither seen nor learned, and those after it move up. The first and the last always stay.
fn hide_tokens(sequence: &mut Sequence, chance: f64, seed: u64) {
    let last = sequence.ids.len() - 1;
    let stays =
        |&place: &usize| place == 0 || place == last || uniform(&[seed, hash_name("mask"), place as u64]) >= chance;
    (sequence.ids, sequence.learned) =
        (0..=last).filter(stays).map(|place| (sequence.ids[place], sequence.learned[place])).unzip();
}
