use std::io::Write;

use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use super::*;

#[derive(Debug, Default)]
struct Outcome {
    rows: Vec<Row>,
    bad_lines: Vec<usize>,
}

fn read(name: &str, bytes: impl AsRef<[u8]>) -> Result<Outcome> {
    let mut file = tempfile::NamedTempFile::new()?;
    file.write_all(bytes.as_ref())?;
    entries(&DataFile::new(name, file.path())).try_fold(Outcome::default(), |mut outcome, entry| {
        match entry? {
            Entry::Row(row) => outcome.rows.push(row),
            Entry::Bad(row) => outcome.bad_lines.push(row.line),
            Entry::Note(_) => {}
        }
        Ok(outcome)
    })
}

fn cells(name: &str, bytes: impl AsRef<[u8]>) -> Value {
    let Outcome { rows, bad_lines } = read(name, &bytes).unwrap();
    assert!(bad_lines.is_empty(), "{bad_lines:?} of {}", String::from_utf8_lossy(bytes.as_ref()));
    rows.into_iter().map(|row| row.cells.into_values().collect::<Value>()).collect()
}

#[test]
fn tables_as_people_save_them_give_the_same_rows() {
    for text in [
        "prompt,answer\n\"a, b, c\",NA\n007,null\n",
        "Prompt;Answer\r\na, b, c;NA\r\n\r\n;\r\n007;null",
        "prompt,answer\r\"a, b, c\",NA\r007,null\r",
        "prompt, answer\n\"a, b, c\", NA\n007, \"null\"\n",
        "'prompt','answer'\n'a, b, c','NA'\n'007','null'\n",
        "sep=:\nprompt:answer\na, b, c:NA\n007:null\n",
        "Support chats, 2026\n\nprompt,answer\n\"a, b, c\",NA\n\u{feff}prompt,answer\n007,null\n",
        "Export\t\t\nprompt\tanswer\t\na, b, c\tNA\t\n007\tnull\t\n",
        "Export\nby Ann\nq|a\na, b, c|NA\n007|null\n",
    ] {
        assert_eq!(cells("a.csv", text), json!([["a, b, c", "NA"], ["007", "null"]]), "{text}");
    }
}

#[test]
fn a_header_is_told_from_a_first_row() {
    for (text, first) in [
        (",text\n0,hello\n1,bye\n", json!(["0", "hello"])),
        ("0,1\nHow are you?,Fine.\n", json!(["How are you?", "Fine."])),
        ("How are you?,Fine.\nWho is it?,Nobody.\n", json!(["How are you?", "Fine."])),
        ("A man runs.\tA dog runs.\t1.5\nIt rains.\tIt is wet.\t4\n", json!(["A man runs.", "A dog runs.", "1.5"])),
        (
            "Is it open on Sundays?,question\nThanks a lot.,praise\nWhere is it?,question\n",
            json!(["Is it open on Sundays?", "question"]),
        ),
        ("Q,A\nWhat is it?,It.\nWho is it?,Me.\nquestion,answer\n", json!(["What is it?", "It."])),
        ("utterance,act,next\nIs it open?,question,answer\n", json!(["Is it open?", "question", "answer"])),
        ("\"prompt\"\t\"answer\"\n\"1\"\t\"Hi\"\t\"Hello\"\n", json!(["1", "Hi", "Hello"])),
        ("Title,,\nIt rains.,It is wet.,4,\nA man runs.,A dog runs.,1.5,\n", json!(["It rains.", "It is wet.", "4"])),
        ("Frage,Antwort\nWie geht es?,Gut.\n", json!(["Wie geht es?", "Gut."])),
        ("text\nOne, two\nThree, four\n", json!(["One, two"])),
    ] {
        assert_eq!(cells("a.csv", text)[0], first, "{text}");
    }
    let message = format!("{:#}", read("a.csv", "Hi,Hello there.\nWho is it?,Nobody.\n").unwrap_err());
    assert!(message.contains("data.header"), "{message}");
}

#[test]
fn stray_quotes_are_text_and_swallow_nothing() {
    let rows = json!([["\"Hi\" she said", "5\" nail"], ["\"open", "b"], ["c", "d"]]);
    assert_eq!(cells("a.tsv", "prompt\tanswer\n\"Hi\" she said\t5\" nail\n\"open\tb\nc\td\n"), rows);
    assert_eq!(
        cells("a.csv", "prompt,answer\n\"a, b\",c\n\"Hi\" she said,d\n"),
        json!([["a, b", "c"], ["\"Hi\" she said", "d"]])
    );
    assert_eq!(cells("a.csv", "prompt,answer\n\"a \\\"b\\\", c\",d\n"), json!([["a \"b\", c", "d"]]));
    let message =
        format!("{:#}", read("a.tsv", "text\tlabel\n\"Good\ta\nBad\tb\nIt is 5\"\tb\nFine\ta\n").unwrap_err());
    assert!(message.contains("line 2") && message.contains("data.quote"), "{message}");
    assert_eq!(cells("a.csv", "prompt,answer\na\rb\u{2029}c,'d'\n"), json!([["a\rb\u{2029}c", "'d'"]]));
}

#[test]
fn every_bad_row_is_reported_and_costs_no_other() {
    let deep = format!("{{\"a\": {}{}}}", "[".repeat(100_000), "]".repeat(100_000));
    for (name, text, kept, bad) in [
        ("a.csv", "prompt,answer\n\"1,\",2\n3,4,5\n6\n7,\"8\n9,10\n".into(), vec![2, 6], vec![3, 4, 5]),
        ("a.jsonl", format!("{{\"a\": \n{{}}\n3\n\n{deep}\n{{\"a\": \"\u{2029}\"}}"), vec![2, 6], vec![1, 3, 5]),
        ("a.json", "[\n{\"a\":\n1},\n{\"a\": x},\n\"a\",\n{}]".into(), vec![2, 6], vec![4, 5]),
    ] {
        let Outcome { rows, bad_lines } = read(name, text).unwrap();
        assert_eq!((rows.iter().map(|row| row.line).collect(), bad_lines), (kept, bad), "{name}");
    }
    assert_eq!(read("a.csv", b"a,b\n\xc3\xa9,\xc3\xa9\n\xff,1\n2,3\n").unwrap().bad_lines, [3]);
}

#[test]
fn every_json_layout_gives_the_same_rows() {
    for text in [
        r#"[{"a": "w", "b": null}, {"a": "x", "b": "NaN"}]"#,
        "[\n{\"a\": \"w\", \"b\": NaN},\n{\"a\": \"x\", \"b\": \"NaN\",},\n]",
        "{\"a\": \"w\", \"b\": NaN}\r\n\r\n\u{feff}{\"a\": \"x\", \"b\": \"NaN\"},",
        "{\n\"a\": \"w\", \"b\": null\n}\n{\n\"a\": \"x\", \"b\": \"NaN\"\n}",
        "{\"version\": [1], \"data\": [\n{\"a\": \"w\", \"b\": null},\n{\"a\": \"x\", \"b\": \"NaN\"}], \"by\": \"me\"}",
        r#"{"pairs": [{"a": "w", "b": null}, {"a": "x", "b": "NaN"}]}"#,
        r#"{"a": ["w", "x"], "b": [null, "NaN"]}"#,
        r#"{"a": {"0": "w", "1": "x"}, "b": {"0": null, "1": "NaN"}}"#,
        r#"{"prompt": {"r1": "w", "r2": "x"}, "b": {"r1": null, "r2": "NaN"}}"#,
        r#"{"r1": {"prompt": "w", "b": null}, "r2": {"prompt": "x", "b": "NaN"}}"#,
        r#"{"0": {"a": "w", "b": null}, "1": {"a": "x", "b": "NaN"}}"#,
        r#"{"columns": ["a", "b"], "index": [0, 1], "data": [["w", null], ["x", "NaN"]]}"#,
    ] {
        assert_eq!(cells("a.json", text), json!([["w", null], ["x", "NaN"]]), "{text}");
    }
    assert_eq!(read("a.json", r#"{"messages": [{"role": "user"}, {"role": "assistant"}]}"#).unwrap().rows.len(), 1);
    for cut_or_doubled in
        [r#"[{"a": 1}, {"a": 2}"#, r#"[{"a": 1}, {"a""#, r#"{"train": [{"a": 1}], "test": [{"a": 2}]}"#]
    {
        assert!(read("a.json", cut_or_doubled).is_err(), "{cut_or_doubled}");
    }
}

#[test]
fn an_encoding_is_found_wherever_its_first_sign_is() {
    let ascii = "a,b\n".repeat(600_000);
    let rows =
        read("a.csv", [b"prompt,answer\n", ascii.as_bytes(), b"caf\xe9 cr\xe8me,\xa35\n"].concat()).unwrap().rows;
    assert_eq!(json!(rows[600_000].cells), json!({"prompt": "café crème", "answer": "£5"}));
}

#[test]
fn a_long_text_comes_in_pieces_that_join_up() {
    for text in ["A line, é.\r\n\r\n".repeat(700_000), "word ".repeat(2_000_000)] {
        let rows = read("a.txt", &text).unwrap().rows;
        assert!(rows.len() == 3 && !rows[0].continues && rows[2].continues);
        assert!(rows.iter().map(|row| row.cells["text"].as_str().unwrap()).collect::<String>() == text);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 500, ..ProptestConfig::default() })]

    #[test]
    fn tables_read_back_as_they_were_written(
        pairs in prop::collection::vec(["x[a ,;|\t\n\r\"'\\\\é😀\u{2029}]{0,12}", "[a ,;|\t\n\r\"'\\\\]{0,12}"], 1..8),
        delimiter in prop::sample::select(&b",;|\t"[..]),
        (quotes_all, is_crlf, is_wide, is_packed) in any::<(bool, bool, bool, bool)>(),
    ) {
        let style = if quotes_all { csv::QuoteStyle::Always } else { csv::QuoteStyle::Necessary };
        let ending = if is_crlf { csv::Terminator::CRLF } else { csv::Terminator::Any(b'\n') };
        let mut writer = csv::WriterBuilder::new().delimiter(delimiter).quote_style(style).terminator(ending).from_writer(Vec::new());
        writer.write_record(["prompt", "answer"]).unwrap();
        pairs.iter().for_each(|pair| writer.write_record(pair).unwrap());
        let objects: Vec<_> = pairs.iter().map(|[prompt, answer]| json!({"prompt": prompt, "answer": answer})).collect();
        let lines = objects.iter().map(|object| format!("{object}\n")).collect();
        for (name, text) in [("a.csv", String::from_utf8(writer.into_inner().unwrap()).unwrap()), ("a.json", format!("{:#}", json!(objects))), ("a.jsonl", lines)] {
            let bytes = if is_wide { format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect() } else { text.into_bytes() };
            let bytes = if is_packed { zstd::encode_all(&bytes[..], 1).unwrap() } else { bytes };
            prop_assert_eq!(cells(name, bytes), json!(pairs));
        }
    }

    #[test]
    fn a_written_csv_runs_no_formula_and_changes_nothing_else(texts in prop::collection::vec("[=+@ \t1a,\"\n-]{0,4}x", 1..6)) {
        let (mut writer, mut bytes) = (crate::CsvWriter::new().unwrap(), Vec::new());
        texts.iter().for_each(|text| writer.push(json!({"text": text, "label": "-1"}).as_object().unwrap()).unwrap());
        writer.finish(&mut bytes).unwrap();
        for (row, text) in cells("a.csv", bytes).as_array().unwrap().iter().zip(&texts) {
            let cell = row[0].as_str().unwrap();
            prop_assert!(!cell.trim_start().starts_with(['=', '+', '-', '@']) && cell.trim_start_matches('\'') == text && row[1] == "-1");
        }
    }

    #[test]
    fn no_bytes_make_a_reader_panic(text in "[a1,;\t\n\r\"'\\\\ \\[\\]{}:é]{0,40}", name in prop::sample::select(&["a.csv", "a.json", "a.jsonl", "a.txt"][..])) {
        prop_assert!(!read(name, text).is_err_and(|error| error.to_string().contains("damaged")));
    }
}
