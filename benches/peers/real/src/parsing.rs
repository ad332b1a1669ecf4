//! Parsers: serde_json, syn and regex.

use std::hint::black_box;

use fastrand::Rng;
use regex::Regex;
use serde_json::{Value, json};
use syn::visit::Visit;
use synthetic::{Checksum, Run};

use crate::words::{sentence, word};

/// Parses a document of 500 orders into values, copies and edits some, and writes those out.
pub fn json(run: &mut Run) -> Checksum {
    let mut rng = Rng::with_seed(0);
    let text = Value::from_iter((0..500).map(|id| order(id, &mut rng))).to_string();
    let rounds = run.share(64);
    let round = |round: usize| {
        let orders: Vec<Value> = serde_json::from_str(black_box(&text)).unwrap();
        let mut chosen: Vec<Value> = orders.iter().skip(round % 3).step_by(3).cloned().collect();
        for order in &mut chosen {
            order["status"] = json!({ "state": "shipped", "round": round });
        }
        serde_json::to_string(&chosen).unwrap().len()
    };
    run.on_each_thread(|_| (0..rounds).map(round).collect())
}

/// Parses one document of 30,000 orders into a tree of over 100 MiB, walks it and drops it, twice.
pub fn json_tree(run: &mut Run) -> Checksum {
    fn weigh(value: &Value) -> usize {
        match value {
            Value::Array(items) => items.iter().map(weigh).sum(),
            Value::Object(fields) => fields.iter().map(|(name, it)| name.len() + weigh(it)).sum(),
            other => other.as_str().map_or(1, str::len),
        }
    }
    // An order at a time, so that the heap has not held a tree before the clock starts.
    let (mut rng, mut text) = (Rng::with_seed(0), String::new());
    for id in 0..run.share(30_000) {
        text.push(if id == 0 { '[' } else { ',' });
        text += &order(id, &mut rng).to_string();
    }
    text.push(']');
    let round = |_| weigh(&serde_json::from_str(black_box(&text)).unwrap());
    run.on_each_thread(|_| (0..2).map(round).collect())
}

fn order(id: usize, rng: &mut Rng) -> Value {
    let item = |rng: &mut Rng| json!({ "name": sentence(rng, 4), "cents": rng.u32(..100_000) });
    json!({
        "id": id,
        "customer": { "name": sentence(rng, 3), "city": word(rng), "member": rng.bool() },
        "items": Value::from_iter((0..rng.usize(1..8)).map(|_| item(rng))),
        "tags": Value::from_iter((0..rng.usize(..5)).map(|_| word(rng))),
        "note": sentence(rng, 30),
    })
}

/// Parses a Rust file of about 2,000 lines and collects its identifiers.
pub fn syn(run: &mut Run) -> Checksum {
    struct Names(Vec<String>);
    impl Visit<'_> for Names {
        fn visit_ident(&mut self, ident: &syn::Ident) {
            self.0.push(ident.to_string());
        }
    }
    let mut rng = Rng::with_seed(0);
    let source: String = (0..100).map(|_| rust_items(&mut rng)).collect();
    let rounds = run.share(12);
    let round = |_| {
        let mut names = Names(Vec::new());
        names.visit_file(&syn::parse_file(black_box(&source)).unwrap());
        names.0.iter().map(String::len).collect::<Checksum>()
    };
    run.on_each_thread(|_| (0..rounds).map(round).collect())
}

fn rust_items(rng: &mut Rng) -> String {
    let (doc, name, field, limit) = (sentence(rng, 12), word(rng), word(rng), rng.u16(..));
    let fields: String = (0..rng.usize(..6))
        .map(|index| format!("{}_{index}: Option<Vec<(u32, String)>>,\n", word(rng)))
        .collect();
    format!(
        r#"/// {doc}
        #[derive(Clone, Debug)]
        pub struct Type{name}<T> {{ {field}: Vec<T>, {fields} }}
        impl<T: Ord + Clone> Type{name}<T> {{
            pub fn find_{name}(&mut self, key: &T, depth: usize) -> Result<Option<T>, Error> {{
                let count = self.{field}.iter().filter(|item| *item < key).count();
                for (index, item) in self.{field}.iter().enumerate() {{
                    match item.cmp(key) {{
                        Ordering::Equal if index + depth < {limit} => return Ok(Some(item.clone())),
                        Ordering::Greater => break,
                        _ => log!("{name}: {{}}", index * 2 + count),
                    }}
                }}
                if count > {limit} {{ Err(Error::Full {{ count, depth }}) }} else {{ Ok(None) }}
            }}
        }}
        "#
    )
}

/// Compiles patterns, as a log filter would, then extracts and replaces with each.
pub fn regex(run: &mut Run) -> Checksum {
    let mut rng = Rng::with_seed(0);
    let mut line = |_| {
        let (user, host, text) = (word(&mut rng), word(&mut rng), sentence(&mut rng, 10));
        format!("{user}@{host}.example took {} ms: {text}\n", rng.u16(..))
    };
    let log: String = (0..100).map(&mut line).collect();
    let rounds = run.share(200);
    run.on_each_thread(|rng| {
        let round = |round: usize| {
            let (a, b) = (word(rng), word(rng));
            let pattern = match round % 4 {
                0 => format!(r"(\w+)@(?:{a}|{b}|[a-z]+)\.example"),
                1 => format!(r"took (\d{{2,5}}) ms: (?:{a}|{b})?"),
                2 => format!(r"(?i)({a}|{b})[a-z]*\s"),
                _ => format!(r"(?m)^([a-z]+)@.*(?:{a}|{b})$"),
            };
            let regex = Regex::new(&pattern).unwrap();
            let found: Vec<String> = regex.captures_iter(&log).map(|c| c[1].into()).collect();
            found.concat().len() + regex.replace_all(&log, "<$1>").len()
        };
        (0..rounds).map(round).collect()
    })
}
