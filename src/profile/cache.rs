//! Measurements are kept on disk, under a key that holds all that they depend on.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::Result;
use crate::folders::{self, remembered};
use crate::gpu::DeviceKind;
use crate::kernels::Tuning;

/// The stored measurement for `key`, or else a new one.
pub fn measure_once<T: Serialize + DeserializeOwned>(
    key: &str,
    measure: impl FnOnce() -> Result<T>,
) -> Result<T> {
    remembered(&folders::cache().join("profiles"), key, |_| true, measure)
}

/// All that a device's speed depends on. That of a software driver includes the cores that it gets.
pub fn device_key(device: &Tuning) -> String {
    let cores = (device.gpu().info.kind == DeviceKind::Software)
        .then(|| (std::thread::available_parallelism().ok(), std::env::var_os("LP_NUM_THREADS")));
    format!("{} {cores:?}", device.fingerprint())
}
