//! Reads tensors out of the fragments that the workers own, a range of rows at a time.

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::autograd::Parameter;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::model::hf::ValueSink;

const NUMBER_BYTES: usize = size_of::<f32>();

/// One of the things that the owner of a trained number keeps for it, all in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Quantity {
    Master,
    FirstMoment,
    SecondMoment,
    /// Summed over the replicas. No checkpoint holds it.
    Gradient,
}

impl Quantity {
    /// What lasts from step to step. Under SGD, that is only the first.
    pub const STATE: [Self; 3] = [Self::Master, Self::FirstMoment, Self::SecondMoment];
}

/// Some of a parameter's stored numbers, whoever owns them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selection {
    pub quantity: Quantity,
    pub parameter: Parameter,
    /// In rising order, and in whole quads.
    pub ranges: Vec<Range<usize>>,
}

/// A range of a parameter's stored numbers, as its owner has sent it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedFragment {
    pub quantity: Quantity,
    pub parameter: Parameter,
    pub numbers: Range<usize>,
    /// How often the parameter has been updated, which is Adam's t.
    pub updates: u64,
    /// The values, which travel apart from the rest.
    #[serde(skip)]
    pub bytes: Bytes,
}

/// Where fragments come from: the workers themselves, or a snapshot of them.
pub trait FragmentSource {
    /// A request whose fragments may still be on their way. It may be dropped.
    type Pending;

    fn request(&mut self, selection: Selection) -> Result<Self::Pending>;

    /// Waits for fragments that cover what was selected, and maybe more.
    fn receive(&mut self, pending: Self::Pending) -> Result<Vec<SavedFragment>>;
}

/// All fragments of all workers, in the coordinator's memory.
pub struct Snapshot(pub Vec<SavedFragment>);

impl FragmentSource for Snapshot {
    type Pending = Selection;

    fn request(&mut self, selection: Selection) -> Result<Selection> {
        Ok(selection)
    }

    fn receive(&mut self, wanted: Selection) -> Result<Vec<SavedFragment>> {
        let is_wanted = |fragment: &&SavedFragment| {
            fragment.parameter == wanted.parameter && fragment.quantity == wanted.quantity
        };
        Ok(self.0.iter().filter(is_wanted).cloned().collect())
    }
}

/// The trained tensors of a job.
pub struct TrainedState<S> {
    pub source: S,
    /// Whether the optimizer keeps Adam's moments.
    pub has_moments: bool,
    /// How many numbers to ask `source` for at a time.
    pub range_len: usize,
}

impl<S: FragmentSource> TrainedState<S> {
    /// Passes the tensor `name` to `sink` in the order of its file, and returns how often it has
    /// been updated. One range is on its way while `sink` takes the one before it, and no more.
    pub fn read(
        &mut self,
        model: &Model,
        quantity: Quantity,
        name: &str,
        sink: ValueSink,
    ) -> Result<u64> {
        let parameter = model.find(name)?;
        let mut all_rows = model.spec(parameter).row_ranges(name, self.range_len).into_iter();
        let mut request_next = |source: &mut S| -> Result<_> {
            let Some(rows) = all_rows.next() else { return Ok(None) };
            let pending =
                source.request(Selection { quantity, parameter, ranges: rows.stored() })?;
            Ok(Some((rows, pending)))
        };
        let mut updates = 0;
        let mut next = request_next(&mut self.source)?;
        while let Some((rows, pending)) = next {
            next = request_next(&mut self.source)?;
            let fragments = self.source.receive(pending)?;
            updates = fragments.first().map_or(updates, |fragment| fragment.updates);
            // A missing fragment would be stored as zeros, and the hash would vouch for them.
            let stored = join(&rows.stored(), fragments)
                .ok_or_else(|| Error::other(format!("the workers sent only a part of {name}")))?;
            sink(&rows.to_file_order(stored))?;
        }
        Ok(updates)
    }

    /// One whole tensor, in the order of its file.
    pub fn read_whole(
        &mut self,
        model: &Model,
        quantity: Quantity,
        name: &str,
    ) -> Result<Vec<f32>> {
        let mut whole = Vec::new();
        self.read(model, quantity, name, &mut |values| {
            whole.extend_from_slice(values);
            Ok(())
        })?;
        Ok(whole)
    }
}

/// The values of `ranges`, end to end. None unless the fragments cover them.
fn join(ranges: &[Range<usize>], fragments: Vec<SavedFragment>) -> Option<Vec<f32>> {
    let mut offsets = Vec::new();
    let mut len = 0;
    for range in ranges {
        offsets.push(len);
        len += range.len();
    }
    let mut values = vec![0.0; len];
    let mut filled = 0;
    for SavedFragment { numbers, bytes, .. } in fragments {
        for (index, common) in overlaps(ranges, &numbers) {
            let to = &mut values[offsets[index] + common.start - ranges[index].start..];
            let from = &bytes[(common.start - numbers.start) * NUMBER_BYTES..];
            bytemuck::cast_slice_mut(&mut to[..common.len()])
                .copy_from_slice(&from[..common.len() * NUMBER_BYTES]);
            filled += common.len();
        }
    }
    (filled == len).then_some(values)
}

/// For each of the rising `ranges` that meets `numbers`, its index and what the two have in common.
pub fn overlaps(
    ranges: &[Range<usize>],
    numbers: &Range<usize>,
) -> impl Iterator<Item = (usize, Range<usize>)> {
    let first = ranges.partition_point(|range| range.end <= numbers.start);
    let end = ranges.partition_point(|range| range.start < numbers.end);
    (first..end).map(|index| {
        (index, ranges[index].start.max(numbers.start)..ranges[index].end.min(numbers.end))
    })
}
