//! Which settings may differ when a run resumes.

use serde_json::{Value, json};

use crate::{Recipe, schema::join};

/// These change speed, memory or what is saved on the way, never the maths. Data is compared by hash, not by
/// where it lies or how it is read.
const FREE_ON_RESUME: [&str; 11] = [
    "training.log_every",
    "tracking",
    "evaluation.checkpoint",
    "parallel",
    "resources",
    "training.micro_batch_size",
    "training.recompute",
    "training.checkpoint_every",
    "training.checkpoint_minutes",
    "training.keep_checkpoints",
    "data.train",
];

/// The differences that make `asked` another run than `saved`, each as "key: old, now new".
pub fn forbidden_changes(saved: &Recipe, asked: &Recipe) -> Vec<String> {
    let mut saved = saved.clone();
    if [&saved, asked].iter().all(|recipe| recipe.data.validation_sources().is_some()) {
        saved.data.validation = asked.data.validation.clone();
    }
    saved.data.reading = asked.data.reading.clone();
    let mut changes = Vec::new();
    compare(&json!(saved), &json!(asked), "", &mut changes);
    changes
}

fn compare(saved: &Value, asked: &Value, path: &str, changes: &mut Vec<String>) {
    match (saved, asked) {
        _ if saved == asked || FREE_ON_RESUME.contains(&path) => {}
        (Value::Object(section), Value::Object(other)) if section.keys().eq(other.keys()) => {
            section.iter().for_each(|(key, value)| compare(value, &asked[key], &join(path, key), changes));
        }
        _ => changes.push(format!("{path}: {saved}, now {asked}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::load::tests::recipe_with;

    #[test]
    fn only_settings_that_change_the_maths_are_forbidden() {
        let saved = recipe_with(&["data.validation=a.json"]).unwrap();
        let free = ["data.validation=b.json", "training.micro_batch_size=1", "resources.threads=1", "data.train=c"];
        assert!(forbidden_changes(&saved, &recipe_with(&free).unwrap()).is_empty());
        let changed = recipe_with(&["data.validation=a.json", "training.seed=1", "lora.rank=4"]).unwrap();
        assert_eq!(forbidden_changes(&saved, &changed), ["lora.rank: null, now 4", "training.seed: 0, now 1"]);
    }
}
