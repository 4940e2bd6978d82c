//! Defaults that depend on other settings. Each is stored, so that the recipe saved with a run has them filled in.

use crate::{Evaluation, Keep, Loss, Metric, Model, Optimizer, Recipe, Reduction, Schedule, Task, Training};

impl Task {
    /// The default comes first.
    pub fn losses(self) -> &'static [Loss] {
        match self {
            Self::Chat | Self::Text | Self::Seq2seq => &[Loss::TokenMean, Loss::RowMean],
            Self::Preference => &[Loss::Dpo, Loss::Hinge, Loss::Ipo, Loss::KtoPair, Loss::Cpo, Loss::Simpo, Loss::Orpo],
            Self::Classification => &[Loss::CrossEntropy, Loss::BinaryCrossEntropy],
            Self::Regression => &[Loss::Mse, Loss::Mae],
        }
    }
}

impl Recipe {
    pub fn loss(&self) -> Loss {
        self.training.loss.unwrap_or(self.task.losses()[0])
    }

    pub fn learning_rate(&self) -> f64 {
        let millionths = match self.task {
            _ if self.model.described().is_some() => 600.0,
            Task::Seq2seq if self.is_fresh() => 500.0,
            Task::Seq2seq => 100.0,
            Task::Chat | Task::Text => 20.0,
            Task::Preference => 5.0,
            Task::Classification | Task::Regression => 30.0,
        };
        let for_optimizer = match self.training.optimizer {
            Optimizer::Adamw | Optimizer::Adam | Optimizer::Adamw8bit => 1.0,
            Optimizer::Rmsprop => 0.1,
            Optimizer::Adagrad => 10.0,
            Optimizer::Sgd | Optimizer::Adafactor => 50.0,
            Optimizer::Adadelta => 1000.0,
        };
        let for_lora = if self.lora.get().is_some() { 10.0 } else { 1.0 };
        self.training.learning_rate.unwrap_or(millionths * for_lora * for_optimizer / 1e6)
    }

    /// Fills in all that needs neither the model nor the data.
    pub(crate) fn resolve(&mut self) {
        let loss = self.loss();
        self.training.learning_rate = Some(self.learning_rate());
        self.training.resolve();
        // A classifier's loss waits for the data, which may have several labels a row.
        if self.task != Task::Classification {
            self.training.loss = Some(loss);
        }
        if self.task == Task::Preference {
            let (preference, is_mean) = (&mut self.preference, [Loss::Ipo, Loss::Simpo, Loss::Orpo].contains(&loss));
            preference.beta.get_or_insert(if loss == Loss::Simpo { 2.0 } else { 0.1 });
            preference.margin = preference.margin.or((loss == Loss::Simpo).then_some(0.5));
            preference.likelihood_weight.get_or_insert([Loss::Cpo, Loss::Orpo].contains(&loss).into());
            preference.log_probability.get_or_insert(if is_mean { Reduction::Mean } else { Reduction::Sum });
        }
        let evaluation = &mut self.evaluation;
        if let Model::New(model) = &mut self.model {
            model.resolve();
            if self.data.validation.get().is_some() {
                evaluation.train_loss.get_or_insert(true);
                evaluation.samples.get_or_insert(1);
            }
        }
        if self.task != Task::Seq2seq {
            evaluation.max_new_tokens.get_or_insert(Evaluation::USUAL_NEW_TOKENS);
        }
        let metrics = evaluation.metrics.get_or_insert_with(|| Metric::usual(self.task).into());
        for implied in
            [Metric::Loss, evaluation.best_by].into_iter().chain(evaluation.judge.as_ref().map(|_| Metric::Judge))
        {
            metrics.extend((!metrics.contains(&implied)).then_some(implied));
        }
    }

    /// Turns epochs into steps, and gives the run's steps.
    pub fn resolve_steps(&mut self, rows: usize) -> usize {
        let (training, evaluation) = (&mut self.training, &mut self.evaluation);
        let epoch = training.steps_per_epoch(rows);
        let steps = training.steps.unwrap_or_else(|| *training.epochs.get_or_insert(3) * epoch);
        let warmup = training.warmup_epochs.take().map(|epochs| (epochs * epoch as f64).round() as usize);
        let scheduled = training.decay_steps.map_or(steps, |end| end.min(steps));
        training.warmup_steps.get_or_insert(warmup.unwrap_or(scheduled.saturating_mul(3) / 100));
        if self.data.validation.get().is_some() {
            evaluation
                .every
                .get_or_insert(((evaluation.every_epochs.take().unwrap_or(1.0) * epoch as f64) as usize).max(1));
        }
        steps
    }
}

impl Training {
    fn resolve(&mut self) {
        let epsilon = match self.optimizer {
            Optimizer::Sgd => None,
            Optimizer::Adadelta => Some(1e-6),
            Optimizer::Adagrad => Some(1e-10),
            Optimizer::Adafactor => Some(f32::EPSILON.into()),
            _ => Some(1e-8),
        };
        self.epsilon = self.epsilon.or(epsilon);
        self.betas = self.betas.or(self.optimizer.is_adam().then_some([0.9, 0.999]));
        self.momentum = self.momentum.or(self.optimizer.has_momentum().then_some(0.9));
        self.power = self.power.or((self.schedule == Schedule::Polynomial).then_some(2.0));
        self.cycles = self.cycles.or((self.schedule == Schedule::CosineWithRestarts).then_some(2));
        self.keep.get_or_insert(if self.patience.is_some() { Keep::Best } else { Keep::Last });
    }
}
