//! Serialises spans by how long ago they were, because hosts share no clock. For `#[serde(with)]`.

use std::time::{Duration, Instant};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::events::{Activity, Span};

#[derive(Serialize, Deserialize)]
struct AgedSpan {
    activity: Activity,
    name: String,
    since_start: Duration,
    since_end: Duration,
}

pub fn serialize<S: Serializer>(spans: &[Span], serializer: S) -> Result<S::Ok, S::Error> {
    let now = Instant::now();
    serializer.collect_seq(spans.iter().map(|span| AgedSpan {
        activity: span.activity,
        name: span.name.clone(),
        since_start: now - span.start,
        since_end: now - span.end,
    }))
}

/// A span that is older than this host's clock can express is dropped.
pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Span>, D::Error> {
    let now = Instant::now();
    let span = |aged: AgedSpan| {
        let start = now.checked_sub(aged.since_start)?;
        let end = now.checked_sub(aged.since_end)?;
        Some(Span { activity: aged.activity, name: aged.name, start, end })
    };
    Ok(Vec::deserialize(deserializer)?.into_iter().filter_map(span).collect())
}
