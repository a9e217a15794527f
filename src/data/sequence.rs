//! The tokens of one row.

/// A row's tokens, unshifted. Without labels, all are trained, and the row is a document that may
/// be cut into windows.
#[derive(Default)]
pub struct Sequence {
    pub ids: Vec<u32>,
    pub labels: Option<Vec<Option<u32>>>,
}

impl Sequence {
    /// The position of the last token that has a label.
    pub fn last_trained(&self) -> Option<usize> {
        match &self.labels {
            Some(labels) => labels.iter().rposition(Option::is_some),
            None => self.ids.len().checked_sub(1),
        }
    }

    /// Makes sure that the last trained token is one of `stops`. If it is not, the first of `stops`
    /// replaces all that follows it, and is trained.
    pub fn end_with_one_of(&mut self, stops: &[u32]) {
        let Some((last, &stop)) = self.last_trained().zip(stops.first()) else { return };
        if !stops.contains(&self.ids[last]) {
            self.ids.splice(last + 1.., [stop]);
            if let Some(labels) = &mut self.labels {
                labels.splice(last + 1.., [Some(stop)]);
            }
        }
    }
}
