//! From gradients to new weights: buckets and their owners, the update rules, the loss scale, the
//! scales of f16 tensors, and the learning rate.

mod buckets;
mod finality;
mod rate;
mod scaler;
mod shards;
mod tensor_scaler;

pub use buckets::{Bucket, Fragment, make_buckets};
pub use finality::Finality;
pub use rate::{Decay, RateSchedule, Rewarming};
pub use scaler::{DynamicScale, FixedScale, LossScaler};
pub use shards::{Rule, Shards, Update};
pub use tensor_scaler::{Review, TensorScaler};
