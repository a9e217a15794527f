//! All layouts that a run's steps have been taken under, in the JSON of `plan.json`.
//!
//! The newest layout is the file's top level. Any that came before it are listed under `earlier`,
//! each with its last step.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::plan_file::{PLAN_FORMAT, is_same_layout, unreadable};
use crate::error::{Error, Result};

const EARLIER: &str = "earlier";

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct EarlierLayout {
    last_step: u64,
    layout: Value,
}

#[derive(Clone)]
pub struct PlanHistory {
    /// The oldest first.
    earlier: Vec<EarlierLayout>,
    newest: Value,
}

impl PlanHistory {
    /// Of a run that has had only this layout.
    pub fn new(layout: Value) -> Self {
        Self { earlier: Vec::new(), newest: layout }
    }

    /// It checks the list, and not the layouts in it.
    pub fn from_json(mut json: Value) -> Result<Self> {
        let Some(earlier) = json.as_object_mut().and_then(|keys| keys.remove(EARLIER)) else {
            return Ok(Self::new(json));
        };
        let earlier = Vec::<EarlierLayout>::deserialize(earlier).map_err(|cause| {
            Error::input(format!("its {EARLIER} layouts cannot be read: {cause}"))
                .with_source(cause)
        })?;
        let steps = std::iter::once(0).chain(earlier.iter().map(|own| own.last_step));
        if !steps.is_sorted_by(|before, after| before < after) {
            return Err(Error::input(format!(
                "each of its {EARLIER} layouts must have a later last_step than the one before, \
                 from 1 on"
            )));
        }
        Ok(Self { earlier, newest: json })
    }

    pub fn to_json(&self) -> Value {
        let mut json = self.newest.clone();
        if self.has_changes() {
            json[EARLIER] = serde_json::json!(self.earlier);
        }
        json
    }

    pub fn newest(&self) -> &Value {
        &self.newest
    }

    pub fn has_changes(&self) -> bool {
        !self.earlier.is_empty()
    }

    /// The steps after which the layout changes.
    pub fn change_steps(&self) -> impl Iterator<Item = u64> {
        self.earlier.iter().map(|own| own.last_step)
    }

    /// The layout of the step that follows `done`.
    pub fn layout_after(&self, done: u64) -> &Value {
        let earlier = self.earlier.iter().find(|own| own.last_step > done);
        earlier.map_or(&self.newest, |own| &own.layout)
    }

    /// Whether both have the same layouts for the first `steps` steps.
    pub fn agrees_with(&self, other: &Self, steps: u64) -> bool {
        let starts = std::iter::once(0).chain(self.change_steps()).chain(other.change_steps());
        starts
            .filter(|&done| done < steps)
            .all(|done| is_same_layout(self.layout_after(done), other.layout_after(done)))
    }

    /// The steps after `done` are taken under `layout`, whatever was known of them before.
    pub fn continue_with(&mut self, done: u64, layout: Value) {
        let of_last_step = done.checked_sub(1).map(|before| self.layout_after(before).clone());
        self.earlier.retain(|own| own.last_step < done);
        if let Some(ended) = of_last_step.filter(|ended| !is_same_layout(ended, &layout)) {
            self.earlier.push(EarlierLayout { last_step: done, layout: ended });
        }
        self.newest = layout;
    }
}

/// The layouts in the text of a plan file.
pub fn parse_history(text: &str) -> Result<PlanHistory> {
    history_of(&serde_json::from_str(text).map_err(unreadable)?)
}

/// The layouts of a plan file, or of a checkpoint.
pub fn history_of(json: &Value) -> Result<PlanHistory> {
    match json["format"].as_u64().filter(|&format| format > PLAN_FORMAT.into()) {
        Some(format) => Err(Error::input(format!(
            "it has format {format}, from a newer Motley. Upgrade to use it"
        ))),
        None => PlanHistory::from_json(json.clone()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::error::ErrorKind;

    fn layout(name: &str) -> Value {
        json!({ "name": name })
    }

    /// The names of the layouts of steps 1 to 8, once the history has been stored and read.
    fn steps(history: &PlanHistory) -> String {
        let read = PlanHistory::from_json(history.to_json()).unwrap();
        (0..8).map(|done| read.layout_after(done)["name"].as_str().unwrap()).collect()
    }

    #[test]
    fn steps_that_are_taken_again_replace_the_layouts_that_they_had() {
        let mut history = PlanHistory::new(layout("x"));
        history.continue_with(0, layout("a"));
        history.continue_with(1, layout("a"));
        assert_eq!(history.to_json(), layout("a"));

        for (done, name, expected, changes) in [
            (2, "b", "aabbbbbb", 1),
            (5, "c", "aabbbccc", 2),
            (5, "d", "aabbbddd", 2),
            (5, "b", "aabbbbbb", 1),
            (6, "e", "aabbbbee", 2),
            (4, "f", "aabbffff", 2),
            (1, "g", "aggggggg", 1),
        ] {
            history.continue_with(done, layout(name));
            assert_eq!((&*steps(&history), history.change_steps().count()), (expected, changes));
        }
    }

    #[test]
    fn a_list_that_is_out_of_order_or_no_list_is_refused() {
        let entry = |last_step: u64| json!({ "last_step": last_step, "layout": {} });
        for earlier in [json!([entry(0)]), json!([entry(3), entry(3)]), json!([{}]), json!(7)] {
            let read = PlanHistory::from_json(json!({ "earlier": earlier }));
            assert_eq!(read.err().map(|error| error.kind()), Some(ErrorKind::Input));
        }
    }

    #[test]
    fn the_format_and_the_order_of_hosts_make_no_other_layout() {
        let file = include_str!("../../tests/fixtures/format-3/plan.json");
        let with_hosts = |format: u32, hosts: [usize; 2]| {
            let mut layout = parse_history(file).unwrap().newest().clone();
            layout["format"] = json!(format);
            for (worker, host) in hosts.into_iter().enumerate() {
                layout["workers"][worker]["host"] = json!(host);
            }
            layout
        };
        for (hosts, is_change) in [([2, 1], false), ([1, 1], true), ([0, 1], true)] {
            let mut history = PlanHistory::new(with_hosts(2, [1, 2]));
            history.continue_with(4, with_hosts(3, hosts));
            assert_eq!(history.has_changes(), is_change, "{hosts:?}");
        }
    }
}
