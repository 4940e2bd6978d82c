//! A GGUF file, and the Modelfile by which Ollama prompts it as it was trained.

use std::{fs, path::Path};

use anyhow::Result;
use luthier_prompts::ChatFormat;
use luthier_protocol::{Meter, ModelFolders};
use luthier_recipe::Task;
use luthier_tables::{Message, Role};
use luthier_weights::{Gguf, GgufType, Prompting, export_gguf};

use crate::RunExport;

/// Ollama's default may pass what a small model has, and a whole context may not fit the memory.
const MOST_CONTEXT: usize = 8192;
const TURNS: [(Role, &str); 6] = [
    (Role::System, "Aaa0"),
    (Role::User, "Bbb1"),
    (Role::Assistant, "Ccc2"),
    (Role::User, "Ddd3"),
    (Role::Assistant, "Eee4"),
    (Role::User, "Fff5"),
];

pub fn write(
    export: &RunExport,
    (model, format): (&ModelFolders, &ChatFormat),
    kind: GgufType,
    path: &Path,
    meter: &Meter,
) -> Result<Vec<String>> {
    // llama.cpp then drops the one that a template writes.
    let bos = format.opening_token();
    let prompting = Prompting { name: export.name, stop_ids: &format.stop_ids, starts_with_bos: bos.is_some() };
    let Gguf { context, mut notes } = export_gguf(model, kind, &prompting, path, meter)?;
    let template = match export.recipe.task {
        Task::Text => Some("{{ .Prompt }}".into()),
        _ => go_template(format, bos.unwrap_or_default()),
    };
    notes.extend(
        template.is_none().then(|| "its Modelfile has no TEMPLATE, so Ollama must read the GGUF file's own".into()),
    );
    let stops = format.stop_ids.iter().flat_map(|&id| format.decode(&[id])).filter(|stop| !stop.contains(['"', '\n']));
    let lines = [
        format!("FROM ./{}", path.file_name().unwrap_or_default().display()),
        format!("PARAMETER num_ctx {}", context.min(MOST_CONTEXT)),
    ];
    let lines = lines.into_iter().chain(stops.map(|stop| format!("PARAMETER stop \"{stop}\"")));
    let lines = lines.chain(template.map(|template| format!("TEMPLATE \"\"\"{template}\"\"\"")));
    fs::write(path.with_file_name("Modelfile"), lines.map(|line| line + "\n").collect::<String>())?;
    Ok(notes)
}

/// The text that the model's own template puts between messages, as a Go template; `None` unless that is all it does.
fn go_template(format: &ChatFormat, bos: &str) -> Option<String> {
    let gaps = |turns: &[(Role, &str)]| {
        let messages: Vec<_> = turns.iter().map(|(role, text)| Message::new(*role, *text)).collect();
        let (prompt, mut gaps) = (format.readable_prompt(&messages).ok()?, Vec::new());
        let last = turns.iter().try_fold(prompt.strip_prefix(bos)?, |rest, (_, text)| {
            rest.split_once(text).map(|(gap, rest)| (gaps.push(gap.to_owned()), rest).1)
        })?;
        Some([gaps, vec![last.into()]].concat())
    };
    let [start, answer, next, answer_again, next_again, last] = &gaps(&TURNS[1..])?[..] else { return None };
    if (answer, next) != (answer_again, next_again) || gaps(&TURNS[1..2])? != [start.as_str(), last] {
        return None;
    }
    // No quotation mark stays, so that no text can end the Modelfile's string.
    let text = |text: &str| {
        let plain = |c: char| {
            if c.is_control() || "\"\\{}".contains(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() }
        };
        format!("{{{{ \"{}\" }}}}", text.chars().map(plain).collect::<String>().replace("\\u000a", "\\n"))
    };
    // A model without a system role gets that text before the first message.
    let (before, after) = match gaps(&TURNS) {
        Some(gaps) if gaps[2..] == [answer.as_str(), next, answer, next, last] => (text(&gaps[0]), text(&gaps[1])),
        Some(_) => return None,
        None => (text(start), text("\n\n")),
    };
    let [start, answer, next, last] = [start, answer, next, last].map(|gap| text(gap));
    Some(format!(
        "{{{{ if .System }}}}{before}{{{{ .System }}}}{after}{{{{ else }}}}{start}{{{{ end }}}}\n\
         {{{{- range $i, $m := .Messages }}}}{{{{ $last := eq (len (slice $.Messages $i)) 1 }}}}\n\
         {{{{- if eq .Role \"user\" }}}}{{{{ .Content }}}}{{{{ if $last }}}}{last}{{{{ else }}}}{answer}{{{{ end }}}}\n\
         {{{{- else if eq .Role \"assistant\" }}}}{{{{ .Content }}}}{{{{ if not $last }}}}{next}{{{{ end }}}}{{{{ end }}}}\n\
         {{{{- end }}}}"
    ))
}
