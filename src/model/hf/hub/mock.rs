//! A hub on loopback, with the real one's redirects and a poor network's failures.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::{Value, json};

use super::download::hex;
use super::settings::HubSettings;

pub const ID: &str = "acme/tiny";
const FILES_PER_PAGE: usize = 2;
const MAX_REQUESTS: usize = 200;

/// What goes wrong with one request for a safetensors file.
#[derive(Clone, Copy)]
pub enum MockFailure {
    /// Hang up after this many bytes.
    Cut(usize),
    /// Keep the connection open and silent after this many bytes.
    Stall(usize),
    Corrupt,
    IgnoreRange,
    Busy,
    /// Answer "too many requests", and ask for a pause of this many seconds.
    Limited(u64),
    /// Answer as a file store does to a link that has expired.
    Forbidden,
}

#[derive(Default)]
pub struct MockState {
    pub commit: String,
    pub files: BTreeMap<String, String>,
    /// Whether [`ID`] is a data set, and no model.
    pub is_data_set: bool,
    /// Makes the model gated.
    pub required_token: Option<String>,
    pub failures: VecDeque<MockFailure>,
    /// Hang up on every request.
    pub down: bool,
    pub requests: usize,
    /// The file and first byte of each download.
    pub downloads: Vec<(String, usize)>,
    stalled: Vec<TcpStream>,
    stopping: bool,
}

pub struct MockHub {
    address: SocketAddr,
    state: Arc<Mutex<MockState>>,
    server: Option<JoinHandle<()>>,
}

impl MockHub {
    pub fn serving(files: &[(&str, &str)]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let files = files.iter().map(|&(name, content)| (name.into(), content.into())).collect();
        let state = Arc::new(Mutex::new(MockState {
            commit: "a".repeat(40),
            files,
            ..MockState::default()
        }));
        let shared = Arc::clone(&state);
        let server = thread::spawn(move || {
            for stream in listener.incoming().take(MAX_REQUESTS) {
                let mut state = shared.lock().unwrap();
                if state.stopping {
                    break;
                }
                state.serve(stream.unwrap());
            }
        });
        Self { address, state, server: Some(server) }
    }

    pub fn state(&self) -> MutexGuard<'_, MockState> {
        self.state.lock().unwrap()
    }

    pub fn settings(&self, home: &Path) -> HubSettings {
        let endpoint =
            |name: &str| (name == "HF_ENDPOINT").then(|| format!("http://{}", self.address));
        let settings = HubSettings::from_variables(endpoint, Some(home)).unwrap();
        HubSettings { cache: home.to_owned(), retry_pause: Duration::ZERO, ..settings }
    }
}

impl Drop for MockHub {
    fn drop(&mut self) {
        if let Ok(mut state) = self.state.lock() {
            state.stopping = true;
        }
        if let (Ok(_wakes_the_server), Some(server)) =
            (TcpStream::connect(self.address), self.server.take())
        {
            let _ = server.join();
        }
    }
}

impl MockState {
    fn serve(&mut self, stream: TcpStream) {
        stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let header = |prefix: &str| head.iter().find_map(|line| line.strip_prefix(prefix));
        self.requests += 1;
        let Some(path) = header("GET /").filter(|_| !self.down) else { return };
        let path =
            path.trim_end_matches(" HTTP/1.1").replace(ID, "ID").replace(&self.commit, "COMMIT");
        let token = header("authorization: Bearer ");
        let admitted =
            self.required_token.as_deref().is_none_or(|required| token == Some(required));
        let from = header("range: bytes=").map_or(0, |r| r.trim_end_matches('-').parse().unwrap());

        let (path, query) = path.split_once('?').unwrap_or((&path, ""));
        let page = query.split_once("page=").map_or(0, |(_, page)| page.parse().unwrap());
        let recursive = query.contains("recursive=true");

        let kind = if self.is_data_set { "datasets" } else { "models" };
        let mut parts: Vec<_> = path.split('/').collect();
        let is_of_kind = match parts[..] {
            ["api", asked, ..] => asked == kind,
            ["store", ..] => true,
            _ => !self.is_data_set || parts.remove(0) == kind,
        };

        let (status, body) = match parts[..] {
            _ if !is_of_kind => refusal(401, "RepoNotFound"),
            ["api", _, "ID", "revision", "main" | "refs%2Fpr%2F1" | "COMMIT"] => {
                ("200 OK".into(), json!({"sha": self.commit}).to_string())
            }
            ["api", _, "ID", "revision", _] => refusal(404, "RevisionNotFound"),
            ["api", _, "ID", "tree", "COMMIT", ref folder @ ..] => {
                self.tree(&folder.concat(), recursive, page, admitted)
            }
            ["ID", "resolve", ..] | ["store", ..] if !admitted => refusal(401, "GatedRepo"),
            ["ID", "resolve", "COMMIT", ref parts @ ..] => {
                let name = parts.join("/");
                (format!("307 Temporary Redirect\r\nLocation: /store/{name}"), String::new())
            }
            ["store", ref parts @ ..] => return self.send_file(stream, &parts.join("/"), from),
            _ => refusal(401, "RepoNotFound"),
        };
        respond(&stream, &status, body.len(), &body);
    }

    fn tree(&self, folder: &str, recursive: bool, page: usize, admitted: bool) -> (String, String) {
        let entry = |(name, content): (&String, &String)| {
            let blob = format!("blob {}\0{content}", content.len());
            let oid = hex(digest(&SHA1_FOR_LEGACY_USE_ONLY, blob.as_bytes()).as_ref());
            let mut entry =
                json!({"type": "file", "path": name, "size": content.len(), "oid": oid});
            if name.ends_with(".safetensors") {
                entry["lfs"] =
                    json!({"oid": if admitted { sha256(content) } else { "*".repeat(64) }});
            }
            entry
        };
        let listed = |file @ (name, _): (&String, &String)| match name.split_once('/') {
            _ if recursive => Some(entry(file)),
            Some((own, _)) if folder.is_empty() => Some(json!({"path": own, "oid": ""})),
            parts => (parts.map_or("", |(own, _)| own) == folder).then(|| entry(file)),
        };
        let mut entries: Vec<Value> = self.files.iter().filter_map(listed).collect();
        let folders = self.files.keys().filter_map(|name| Some(name.rsplit_once('/')?.0));
        let folder_entry = |path| json!({"type": "directory", "path": path, "oid": ""});
        entries.extend(folders.filter(|_| self.is_data_set).map(folder_entry));
        let mut pages = entries.chunks(FILES_PER_PAGE).skip(page);
        let body = json!(pages.next().unwrap_or_default()).to_string();
        let link = pages.next().map(|_| {
            format!("\r\nLink: </tree?recursive={recursive}&page={}>; rel=\"next\"", page + 1)
        });
        (format!("200 OK{}", link.unwrap_or_default()), body)
    }

    fn send_file(&mut self, stream: TcpStream, name: &str, from: usize) {
        self.downloads.push((name.to_owned(), from));
        let failure = self.failures.pop_front_if(|_| name.ends_with(".safetensors"));
        let whole = &self.files[name];
        let rest = &self.files[name][from..];
        let status = if from > 0 { "206 Partial Content" } else { "200 OK" };
        match failure {
            None => respond(&stream, status, rest.len(), rest),
            Some(MockFailure::Cut(bytes)) => respond(&stream, status, rest.len(), &rest[..bytes]),
            Some(MockFailure::Stall(bytes)) => {
                respond(&stream, status, rest.len(), &rest[..bytes]);
                self.stalled.push(stream);
            }
            Some(MockFailure::Corrupt) => {
                respond(&stream, status, rest.len(), &"?".repeat(rest.len()))
            }
            Some(MockFailure::IgnoreRange) => respond(&stream, "200 OK", whole.len(), whole),
            Some(MockFailure::Busy) => respond(&stream, "503 Service Unavailable", 0, ""),
            Some(MockFailure::Limited(seconds)) => {
                respond(
                    &stream,
                    &format!("429 Too Many Requests\r\nRetry-After: {seconds}"),
                    0,
                    "",
                );
            }
            Some(MockFailure::Forbidden) => respond(&stream, "403 Forbidden", 0, ""),
        }
    }
}

pub fn sha256(content: &str) -> String {
    hex(digest(&SHA256, content.as_bytes()).as_ref())
}

fn refusal(status: u16, code: &str) -> (String, String) {
    (format!("{status} No\r\nX-Error-Code: {code}"), String::new())
}

fn respond(mut stream: &TcpStream, status: &str, length: usize, body: &str) {
    let head = format!("HTTP/1.1 {status}\r\nContent-Length: {length}\r\nConnection: close");
    // The client may have given up.
    let _ = stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes());
}
