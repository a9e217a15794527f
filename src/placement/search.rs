//! One call of the planner, on the devices of the members as they measure and have run.

use super::host_memory;
use super::layout::Layout;
use super::request::PlanRequest;
use crate::cluster::{Device, Hosts, OfferedDevice};
use crate::error::Result;
use crate::planner::{self, Forecast, Hardware, HostMemory, Pins, Workload};
use crate::schedule::Plan;

/// The fastest layout that keeps `pins`.
pub fn search(hosts: &mut Hosts, request: &PlanRequest, pins: &Pins) -> Result<Layout> {
    Search::prepare(hosts, request, pins)?.run()
}

/// A search whose devices and links have been measured, so that it needs only a processor.
pub struct Search<'a> {
    request: PlanRequest<'a>,
    pins: Pins,
    workload: Workload,
    offered: Vec<OfferedDevice>,
    hardware: Hardware,
}

impl<'a> Search<'a> {
    pub fn prepare(hosts: &mut Hosts, request: &PlanRequest<'a>, pins: &Pins) -> Result<Self> {
        // What cannot work is refused before anything is tuned, measured or allocated.
        planner::check_feasible(
            &request.workload_without_activations(),
            &hosts.memory_limits(),
            pins,
        )?;
        hosts.profile(&request.profile_request())?;
        let mut offered = hosts.offered_devices(request.operands)?;
        let workload =
            request.workload_with(offered.iter().flat_map(|own| own.device.choices()))?;
        if request.saves_checkpoints {
            host_memory::leave_room_for_checkpoint(request, &mut offered);
        }
        let hardware = request.hardware(&offered)?;
        Ok(Self { request: *request, pins: pins.clone(), workload, offered, hardware })
    }

    pub fn run(self) -> Result<Layout> {
        let Self { request, pins, workload, mut offered, mut hardware } = self;
        let slowdowns: Vec<_> = offered.iter().map(|own| own.slowdown).collect();
        loop {
            let (plan, mut forecast) =
                planner::plan(&workload, &hardware.slowed(&slowdowns), &pins)?;
            let layout = Layout {
                devices: plan.devices.iter().map(|&index| offered[index].device.clone()).collect(),
                plan,
                operands: request.operands,
                kernels: request.settings.kernels,
                bucket_size: request.settings.bucket_size,
                forecast: None,
            };
            if !request.saves_checkpoints
                || host_memory::fit_checkpoint(&layout, &request, &mut forecast, &mut offered)?
            {
                return Ok(Layout { forecast: Some(forecast), ..layout });
            }
            hardware = request.hardware(&offered)?;
        }
    }
}

/// What the planner predicts for a layout on this host. A stored one is measured for it.
pub fn forecast(layout: Layout, request: &PlanRequest) -> Result<Forecast> {
    if let Some(forecast) = layout.forecast {
        return Ok(forecast);
    }
    let request = request.with_operands(layout.operands);
    let measure = |device: Device| {
        let tuning = device.local().expect("a device of this host");
        let measurements = request.profile_request().measure(tuning)?;
        Ok(OfferedDevice {
            device,
            measurements,
            slowdown: 1.0,
            memory_bytes: None,
            host_memory: HostMemory::default(),
            shares_host_memory: false,
        })
    };
    let offered = layout.devices.into_iter().map(measure).collect::<Result<Vec<_>>>()?;
    let workload = request.workload_with(offered.iter().flat_map(|own| own.device.choices()))?;
    let plan = Plan { devices: (0..offered.len()).collect(), ..layout.plan };
    Ok(planner::forecast(&workload, &request.hardware(&offered)?, &plan))
}
