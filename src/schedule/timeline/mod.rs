//! One simulated step, to be shown as text, SVG or JSON.

mod step;
mod svg;
mod text;

pub use self::step::SimulatedTimeline;
