//! Trains on two hosts over loopback, is stopped halfway, and resumes.

use motley::{Agent, ErrorKind, Event, JoinSettings, Result, Run, RunSettings, StopToken};

fn main() -> Result<()> {
    motley::isolate_shader_compiler();
    let folder = tempfile::tempdir()?;
    let mut settings = RunSettings::default();
    settings.model = Some("examples/quickstart/model".into());
    settings.data = vec!["examples/quickstart/train.txt".into()];
    settings.out = Some(folder.path().into());
    settings.resume = true;
    settings.training.steps = Some(20);
    settings.training.dp = Some(2);
    settings.cluster.hosts = Some(2);
    settings.cluster.listen = Some(([127, 0, 0, 1], 0).into());
    assert_eq!(train(&settings, Some(10)).unwrap_err().kind(), ErrorKind::Interrupted);
    train(&settings, None)
}

fn train(settings: &RunSettings, stop_after: Option<u64>) -> Result<()> {
    let stop = StopToken::new();
    let run = Run::new(settings.clone()).with_stop_token(stop.clone());
    let run = run.on_event(move |event| match event {
        // The other host would run this, or `motley join`, with a copy of the ticket.
        Event::TicketWritten { file } => {
            let mut host = JoinSettings::default();
            host.ticket = file.display().to_string();
            std::thread::spawn(|| Agent::new(host).serve());
        }
        Event::Step(record) if Some(record.step.0) == stop_after => stop.stop(),
        event => println!("{event}"),
    });
    run.train().map(|outcome| println!("{outcome:?}"))
}
