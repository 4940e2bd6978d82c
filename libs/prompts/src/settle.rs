//! The settings that follow from a recipe's data.

use anyhow::Result;
use luthier_arch::{ModelConfig, TaskHead};
use luthier_recipe::{BleuTokenizer, Evaluation, Metric, Recipe};

use crate::{Dataset, languages::is_chinese};

impl Dataset {
    /// Fills them in, adds any warnings, and gives the head that the task needs.
    pub fn settle(&mut self, recipe: &mut Recipe, config: &ModelConfig) -> Result<Option<TaskHead>> {
        recipe.data.max_length = Some(self.labelling.max_length);
        let head = self.targets.head(recipe, config.task_head.as_ref())?;
        if config.task_head.as_ref().zip(head.as_ref()).is_some_and(|(old, new)| old.labels != new.labels) {
            self.warnings.push(
                "the model's head has other labels than this run, or another order, so a new head is trained".into(),
            );
        }
        if let Some(translator) = &self.format.translator {
            if translator.prefix.is_empty()
                && config.family.is_t5()
                && !recipe.is_fresh()
                && recipe.data.prefix.is_none()
            {
                self.warnings.push("T5 is told its task by a prefix, and gets none; give data.source_language and data.target_language, or data.prefix".into());
            }
            self.settle_translation(recipe, config.context)?;
        }
        Ok(head)
    }

    fn settle_translation(&mut self, Recipe { evaluation, data, .. }: &mut Recipe, context: usize) -> Result<()> {
        let Some(rows) = &self.validation else { return Ok(()) };
        if evaluation.metrics().contains(&Metric::Bleu)
            && data.reading.target_language.as_deref().is_some_and(is_chinese)
        {
            evaluation.bleu_tokenizer.get_or_insert(BleuTokenizer::Zh);
        }
        let longest = (0..rows.count())
            .try_fold(0, |longest, row| rows.get(row).map(|row| row.sequences[1].learned_count().max(longest)))?;
        let most =
            *evaluation.max_new_tokens.get_or_insert((longest * 3 / 2).min(context).max(Evaluation::USUAL_NEW_TOKENS));
        if most < longest {
            self.warnings.push(format!("evaluation.max_new_tokens is {most}, but targets have up to {longest} tokens, so some answers may be cut short"));
        }
        Ok(())
    }
}
