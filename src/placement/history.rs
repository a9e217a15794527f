//! All layouts that a run's steps have been taken under, in the JSON of `plan.json`.
//!
//! The newest layout is the file's top level. Any that came before it are listed under `earlier`,
//! each with its last step.

use serde::{Deserialize, Serialize};
use serde_json::Value;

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

    /// The steps after `done` are taken under `layout`, whatever was known of them before.
    pub fn continue_with(&mut self, done: u64, layout: Value) {
        let of_last_step = done.checked_sub(1).map(|before| self.layout_after(before).clone());
        self.earlier.retain(|own| own.last_step < done);
        if let Some(ended) = of_last_step.filter(|ended| *ended != layout) {
            self.earlier.push(EarlierLayout { last_step: done, layout: ended });
        }
        self.newest = layout;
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
}
