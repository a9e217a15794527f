//! One command line for every task, with the variables that launchers set.

use std::net::UdpSocket;

use super::*;

const TORCHRUN: [&str; 2] = ["RANK", "WORLD_SIZE"];
const MPIRUN: [&str; 2] = ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"];
const SRUN: [&str; 2] = ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"];

impl Project {
    /// The last task gets `fault`.
    fn launch<const N: usize>(
        &self,
        [rank, tasks]: [&str; 2],
        flags: &str,
        fault: &str,
    ) -> [Process; N] {
        let port = UdpSocket::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        std::array::from_fn(|task| {
            let mut command = self.command(&format!("{JOB} --out run --pp {N} {flags}"));
            command.env(rank, task.to_string()).env(tasks, N.to_string());
            command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.to_string());
            command.env("MOTLEY_SECRET", "a secret of a launched job");
            Process::start(command.env("MOTLEY_FAULT", if task + 1 == N { fault } else { "" }))
        })
    }
}

#[test]
fn after_a_fault_every_task_names_the_lost_one_and_exits_with_75_and_the_same_line_goes_on() {
    let project = Project::new();
    let flags = "--steps 6 --host-timeout 4";
    let [mut first, mut second, _dead] = project.launch(TORCHRUN, flags, "kill:2:copying");
    first.expect_exit(75, "error: rank 2 (");
    second.expect_exit(75, "rank 2 (");
    let before_resume = project.step_lines();

    let [mut first, others @ ..] = project.launch::<3>(SRUN, flags, "");
    first.expect_code(0);
    others.into_iter().for_each(|mut task| task.expect_code(0));
    assert_eq!(project.steps_kept(&before_resume), 2);
    assert_eq!(project.layout_size(), LayoutSize { hosts: 3, pp: 3, dp: 1 });
    assert!(!project.path("run/ticket").exists());

    let started = project.last_start();
    project.launch::<3>(SRUN, flags, "").into_iter().for_each(|mut task| task.expect_code(0));
    assert_eq!(project.last_start(), started);
    project.compare_with_one_device();
}

#[test]
fn a_signal_to_any_task_saves_the_job() {
    let project = Project::new();
    let [mut first, mut second] =
        project.launch(MPIRUN, &format!("{ENDLESS} --checkpoint-every 1h"), "");
    project.wait_for_more_steps(&mut first);
    second.signal("TERM");
    second.expect_code(1);
    first.expect_code(1);
    project.assert_last_step_is_saved();
}

#[test]
fn a_launched_job_needs_a_secret_and_all_its_tasks_and_the_message_says_what_is_missing() {
    let project = Project::new();
    let port = UdpSocket::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut first =
        project.command(&format!("{JOB} --out run --stall-timeout 1 --listen 127.0.0.1:{port}"));
    first.env("RANK", "0").env("WORLD_SIZE", "3");
    assert_refused(&mut first, &["MOTLEY_SECRET", "--secret-file"]);
    project.write("secret", "a secret of a launched job\n");
    Process::start(first.args(["--secret-file", "secret"]))
        .expect_exit(75, "ranks [1, 2] have not joined");
}
