use serde_json::{Value, json};

use super::*;

fn read(rows: Value, wanted: Option<Shape>) -> Result<(Vec<Record>, Report)> {
    let rows = if rows.is_array() { serde_json::from_value(rows)? } else { vec![rows] };
    let row = |(cells, line): (Value, _)| {
        Ok(Entry::Row(Row { file: "a".into(), line, cells: serde_json::from_value(cells)?, continues: false }))
    };
    let (mut records, mut report) = (Vec::new(), Report::default());
    assemble(rows.into_iter().zip(1..).map(row), &Reading::default(), wanted, &mut report, &mut |record| {
        records.push(record);
        Ok(())
    })?;
    Ok((records, report))
}

/// It must read back as itself.
fn sample(row: Value) -> Value {
    let once = |row: &Value| {
        let (records, report) = read(row.clone(), None).unwrap();
        json!(records.first().and_then(|record| record.sample.clone()).unwrap_or_else(|| panic!("{row}: {report:?}")))
    };
    let sample = once(&row);
    assert_eq!(once(&sample), sample);
    sample
}

fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

#[test]
fn every_form_of_a_conversation_gives_the_same() {
    let (user, assistant) = (message("user", "a\nb"), message("assistant", " c"));
    let parts = json!([{"type": "text", "text": "a\n"}, {"type": "text", "text": "b"}]);
    for row in [
        json!({"instruction": "a", "input": "b", "output": " c", "text": "all", "category": "open"}),
        json!({"Question": "a\nb", "ANSWER": " c", "system": ""}),
        json!({"input": "a\nb", "target": " c"}),
        json!({"messages": [{"role": "user", "content": parts, "tool_calls": null}, assistant, user]}),
        json!({"messages": json!([user, assistant]).to_string()}),
        json!({"prompt": [user], "completion": [assistant]}),
        json!({"conversations": [{"from": "user", "value": "a\nb"}, {"From": "GPT", "Value": " c"}]}),
    ] {
        assert_eq!(sample(row), json!({"messages": [user, assistant]}));
    }
}

#[test]
fn a_structured_answer_is_learned_as_json() {
    for answer in
        [json!([{"type": "CITY", "text": "Rome"}]), json!({"from": "user", "content": "a", "to": "b"}), json!([])]
    {
        assert_eq!(sample(json!({"prompt": "a", "answer": answer}))["messages"][1]["content"], answer.to_string());
    }
    assert_eq!(read(json!({"prompt": "[{'role': 'user', 'content': 'a'}]", "answer": "b"}), None).unwrap().1.bad, 1);
    assert!(read(json!({"prompt": "a", "completion": "b", "label": false}), Some(Shape::Chat)).is_err());
}

#[test]
fn a_tree_may_have_a_message_in_each_row() {
    let row = |id: u8, parent: Option<u8>, role: &str| json!({"message_id": id, "parent_id": parent, "role": role, "text": id, "labels": null});
    let (records, report) =
        read(json!([row(1, None, "prompter"), row(2, Some(1), "assistant"), row(3, Some(2), "prompter")]), None)
            .unwrap();
    let samples: Vec<_> = records.iter().filter_map(|record| record.sample.as_ref()).collect();
    assert_eq!(
        (json!(samples), report.kept),
        (json!([{"messages": [message("user", "1"), message("assistant", "2")]}]), 3)
    );
}

#[test]
fn both_forms_of_tool_calls_give_the_same() {
    let (tool, call) = (json!({"name": "f", "parameters": {}}), json!({"name": "f", "arguments": {"x": 1}}));
    let turn = |from: &str, value: &str| json!({"from": from, "value": value});
    let turns =
        [turn("human", "a"), turn("function_call", &call.to_string()), turn("observation", "2"), turn("gpt", "b")];
    let calls = json!({"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "f", "arguments": "{\"x\": 1}"}}]});
    let openai = sample(json!({
        "messages": [message("user", "a"), calls, message("tool", "2"), message("assistant", "b")],
        "tools": [{"type": "function", "function": tool}],
    }));
    assert_eq!(openai["messages"][1]["tool_calls"], json!([{"type": "function", "function": call}]));
    assert_eq!(sample(json!({"conversations": turns, "tools": json!([tool]).to_string()})), openai);
}

#[test]
fn every_form_of_a_preference_gives_the_same() {
    let (user, good, bad) = (message("user", "q"), message("assistant", "a"), message("assistant", "b"));
    for row in [
        json!({"instruction": "q", "input": "", "output": "x", "chosen": "a", "rejected": "b"}),
        json!({"prompt": [user], "chosen": [good], "rejected": [bad]}),
        json!({"chosen": [user, good], "rejected": [user, bad]}),
        json!({"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "\n\nHuman: q\n\nAssistant: b"}),
        json!({"prompt": "q", "chosen": [user, good], "rejected": [user, bad], "messages": [user, good]}),
        json!({"input": {"messages": [user]}, "preferred_output": [good], "non_preferred_output": [bad]}),
        json!({"conversations": [{"from": "human", "value": "q"}], "chosen": {"from": "gpt", "value": "a"}, "rejected": bad}),
    ] {
        assert_eq!(sample(row), json!({"messages": [user], "chosen": [good], "rejected": [bad]}));
    }
}

#[test]
fn translations_labels_scores_and_text_are_told_apart() {
    let translation = json!({"source": "a", "target": "b"});
    for (row, expected) in [
        (json!({"translation": {"en": "a", "de": "b"}}), &translation),
        (json!({"id": 1, "EN": "a", "DE": "b"}), &translation),
        (json!({"Text": "a", "Category": "007"}), &json!({"text": "a", "labels": ["007"]})),
        (json!({"text": "a", "target": 1}), &json!({"text": "a", "labels": ["1"]})),
        (
            json!({"premise": "a", "hypothesis": "b", "label": [0, 2]}),
            &json!({"text": "a", "text_pair": "b", "labels": ["0", "2"]}),
        ),
        (json!({"sentence": "a", "label": "3,8"}), &json!({"text": "a", "scores": [3.8]})),
        (json!({"text": "a", "answer": "", "source": "web"}), &json!({"text": "a"})),
    ] {
        assert_eq!(&sample(row), expected);
    }
}

#[test]
fn unusable_rows_are_reported_with_a_field_and_a_reason() {
    let user = message("user", "a");
    for (messages, reason) in [
        (json!([user]), "no answer"),
        (json!([user, message("assistant", " ")]), "empty"),
        (json!([user, {"role": "assistant", "content": "b", "weight": 0}]), "no answer"),
        (json!([user, {"role": "assistant", "tool_calls": [{}]}]), "message 2: a tool call has no `name`"),
        (json!([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]), "image_url"),
        (json!([message("narrator", "a")]), "narrator"),
        (json!(null), "empty"),
    ] {
        let (records, report) = read(json!({"messages": messages}), None).unwrap();
        let row = &report.bad_rows[0];
        assert!(records.is_empty() && row.reason.contains(reason) && row.field.as_deref() == Some("messages"), "{row}");
    }
}

#[test]
fn an_ambiguous_file_gets_the_candidates_and_the_line_that_settles_it() {
    let message =
        format!("{:#}", read(json!({"prompt": "a", "output": "b", "response": "c"}), Some(Shape::Chat)).unwrap_err());
    assert!(
        message.contains("`output`, `response`") && message.contains("data.columns: {answer: output}"),
        "{message}"
    );
    let note = &read(json!({"text": "a", "label": "b", "rating": 1}), None).unwrap().1.notes[0];
    assert!(note.contains("{text: text, label: label}") && note.contains("{text: text, score: rating}"), "{note}");
}

#[test]
fn a_column_that_appears_late_is_used() {
    let mut rows = vec![json!({"prompt": "a", "answer": "b"}); 2 * HEAD_ROWS];
    rows.push(json!({"prompt": "a", "answer": "b", "system": "s", "history": [["c", "d"]], "user": "u42"}));
    let (records, report) = read(rows.into(), None).unwrap();
    let texts = records[2 * HEAD_ROWS].sample.as_ref().unwrap().texts();
    assert_eq!(texts.into_iter().map(|(text, _)| text).collect::<String>(), "scdab");
    assert!(report.notes[0].contains("not using `user`"));
}

#[test]
fn a_tree_gives_each_row_its_parents_and_names_what_is_broken() {
    let row = |id: u8, parent: Value| json!({"id": id, "parent_id": parent, "prompt": "q", "answer": id});
    let rows = [
        (2, json!(1.0)),
        (1, json!("None")),
        (3, json!(9)),
        (4, json!(4)),
        (5, json!(6)),
        (6, json!(5)),
        (7, json!(6)),
        (1, json!(null)),
    ];
    let (records, report) = read(rows.map(|(id, parent)| row(id, parent)).into(), None).unwrap();
    let texts = records[0].sample.as_ref().unwrap().texts();
    assert_eq!(texts, [("q".into(), false), ("1".into(), false), ("q".into(), false), ("2".into(), true)]);
    assert_eq!((records.len(), records[0].keys.unit), (2, records[1].keys.unit));
    let expected = ["orphan", "cycle", "cycle", "cycle", "continues line 6", "line 2 has the id `1` too"];
    assert!(
        report.bad == 6 && report.bad_rows.iter().zip(expected).all(|(row, word)| row.reason.contains(word)),
        "{report:?}"
    );
}
