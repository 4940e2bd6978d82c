//! A batch of rows, packed into passes and run through the model.

use anyhow::Result;
use luthier_arch::random::{hash, hash_name};
use luthier_models::Training;
use luthier_prompts::{Example, Rows, Sequence};
use luthier_protocol::Scores;
use luthier_recipe::Metric;
use tch::{Kind, Tensor};

use super::{
    augment::augmented,
    objective::{Measured, Part, table},
    trainer::Trainer,
};

pub struct Batch {
    pub passes: Vec<Vec<Part>>,
    /// For each row.
    pub given: Vec<Vec<f64>>,
    /// Where each row's reference outputs are kept.
    pub slots: Vec<usize>,
}

impl Trainer<'_> {
    /// `step` counts from 0.
    pub(super) fn training_batch(&mut self, step: usize) -> Result<Batch> {
        let (job, epoch, rows) = (self.job, step / self.order.steps_per_epoch, self.order.batch(step).to_vec());
        let one = |&row: &usize| {
            let seed = hash(&[job.recipe.training.seed, hash_name("row"), step as u64, row as u64]);
            Ok((augmented(job, &self.model.format, row, epoch, seed)?, seed, self.reference.training_slot(epoch, row)))
        };
        self.batch(rows.iter().map(one))
    }

    pub(super) fn validation_batch(&self, rows: &Rows, chosen: impl Iterator<Item = usize>) -> Result<Batch> {
        self.batch(chosen.map(|row| Ok((rows.get(row)?, 0, row))))
    }

    /// From each row's example, seed and slot.
    fn batch(&self, rows: impl Iterator<Item = Result<(Example, u64, usize)>>) -> Result<Batch> {
        let (mut parts, mut given, mut slots) = (Vec::new(), Vec::new(), Vec::new());
        for (row, read) in rows.enumerate() {
            let (mut example, seed, slot) = read?;
            given.push(self.reference.fill(slot, self.objective.given(&example)?));
            slots.push(slot);
            let learned_in_row = example.sequences.iter().map(Sequence::learned_count).sum();
            let mut source = self.model.format.translator.as_ref().map(|_| example.sequences.remove(0).ids);
            // A target's start, and the token that follows a full context, stand outside the count.
            let uncounted = usize::from(source.is_some() || self.model.format.continues_text());
            let groups = match self.objective.keeps_rows_whole() {
                true => vec![example.sequences],
                false => example.sequences.into_iter().map(|sequence| vec![sequence]).collect(),
            };
            parts.extend(groups.into_iter().zip(0..).map(|(sequences, index)| {
                Part {
                    row,
                    learned_in_row,
                    tokens: sequences
                        .iter()
                        .map(|sequence| sequence.ids.len())
                        .chain(source.as_ref().map(Vec::len))
                        .sum::<usize>()
                        - uncounted,
                    source: source.take(),
                    seed: hash(&[seed, index]),
                    sequences,
                }
            }));
        }
        Ok(Batch { passes: self.limits.pack(parts, |part| part.tokens), given, slots })
    }

    /// Each row's outputs, without gradients.
    pub(super) fn measure(&self, batch: &Batch, training: Option<Training>) -> Result<Vec<Measured>> {
        let measure = |pass: &Vec<Part>| {
            self.ensure_not_stopped().map(|()| tch::no_grad(|| self.objective.measure(&self.model, pass, training)))
        };
        gather(batch, &batch.passes.iter().map(measure).collect::<Result<Vec<_>>>()?)
    }

    /// Each row's outputs. Adds the gradient of `scale` times the batch's loss to the parameters.
    pub(super) fn descend(&self, batch: &Batch, training: Training, scale: f64) -> Result<Vec<Measured>> {
        let device = self.model.network.placement.device;
        let (given, mut outputs) = (table(batch.given.iter()).to_device(device), Vec::new());
        let is_needed = self.objective.couples_rows() && batch.passes.len() > 1;
        let preview = is_needed.then(|| self.measure(batch, Some(training))).transpose()?;
        let preview = preview.map(|rows| table(rows.iter().map(|row| &row.outputs)).to_device(device));
        for pass in &batch.passes {
            self.ensure_not_stopped()?;
            let (own, rows) =
                (self.objective.measure(&self.model, pass, Some(training)), rows_of(pass).to_device(device));
            // Unless the objective couples rows, the outputs of other passes have no part in this one's gradient.
            let all = match &preview {
                Some(preview) => preview.index_copy(0, &rows, &own),
                None => {
                    Tensor::zeros([given.size()[0], own.size()[1]], (Kind::Double, device)).index_add(0, &rows, &own)
                }
            };
            (self.objective.loss(&all, &given) * scale).backward();
            outputs.push(own.detach());
        }
        gather(batch, &outputs)
    }

    pub(super) fn loss(&self, rows: &[Measured]) -> f64 {
        self.objective
            .loss(&table(rows.iter().map(|row| &row.outputs)), &table(rows.iter().map(|row| &row.given)))
            .double_value(&[])
    }

    /// The recipe's metrics that need no generated text.
    pub(super) fn scores(&self, rows: &[Measured]) -> Scores {
        self.scores_by(
            if self.reference.is_missing { &[Metric::Perplexity] } else { self.job.recipe.evaluation.metrics() },
            rows,
        )
    }

    pub(super) fn scores_by(&self, metrics: &[Metric], rows: &[Measured]) -> Scores {
        let score = |metric: Metric| {
            if metric == Metric::Loss { Some(self.loss(rows)) } else { self.objective.score(metric, rows) }
        };
        metrics.iter().filter_map(|&metric| Some((metric.to_string(), score(metric)?))).collect()
    }
}

fn rows_of(pass: &[Part]) -> Tensor {
    Tensor::from_slice(&pass.iter().map(|part| part.row as i64).collect::<Vec<_>>())
}

/// Adds up the outputs of each row's parts.
fn gather(batch: &Batch, outputs: &[Tensor]) -> Result<Vec<Measured>> {
    let outputs = Tensor::cat(outputs, 0).to_device(tch::Device::Cpu);
    let (width, values) = (outputs.size()[1] as usize, Vec::<f64>::try_from(outputs.view(-1))?);
    let mut rows: Vec<_> =
        batch.given.iter().map(|given| Measured { outputs: vec![0.0; width], given: given.clone() }).collect();
    for (part, values) in batch.passes.iter().flatten().zip(values.chunks(width)) {
        rows[part.row].outputs.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
    }
    Ok(rows)
}
