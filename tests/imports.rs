//! Imports run one way: down the layers between folders, and in no circle between files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{Attribute, Item, UseTree, Visibility};

/// A module directly under `src/` may import only from the lines below its own.
const LAYERS: &[&[&str]] = &[
    &["cli"],
    &["run", "bench"],
    &["train", "report", "sampling"],
    &["placement"],
    &["cluster"],
    &["profile"],
    &["config"],
    &["worker", "planner", "data"],
    &["checkpoint", "schedule"],
    &["model", "optim"],
    &["autograd"],
    &["kernels"],
    &["quant"],
    &["gpu"],
];

/// The names from the crate's root to a module or an item.
type ModulePath = Vec<String>;

/// What one file names, outside its tests.
#[derive(Default)]
struct SourceFile {
    /// Where each name that it brings into scope comes from.
    aliases: BTreeMap<String, ModulePath>,
    /// The paths that its code depends on. A re-export is no dependency.
    dependencies: Vec<ModulePath>,
    children: Vec<String>,
    /// The first and the last name of every path, which covers crates, macros and functions.
    names: BTreeSet<String>,
}

struct Reader<'a> {
    module: &'a [String],
    file: SourceFile,
}

impl Reader<'_> {
    /// None for a path into another crate, or to something local.
    fn absolute(&self, path: &[String]) -> Option<ModulePath> {
        let ups = path.iter().take_while(|name| *name == "super").count();
        let (base, rest) = match path.first()?.as_str() {
            "crate" => (&[][..], &path[1..]),
            "self" => (self.module, &path[1..]),
            "super" => (&self.module[..self.module.len().saturating_sub(ups)], &path[ups..]),
            _ if path.len() > 1 && self.file.children.contains(&path[0]) => (self.module, path),
            first => (&self.file.aliases.get(first).filter(|_| path.len() > 1)?[..], &path[1..]),
        };
        Some([base, rest].concat())
    }

    fn read_use(&mut self, prefix: &[String], tree: &UseTree, is_reexport: bool) {
        let (name, alias) = match tree {
            UseTree::Path(path) => {
                let prefix = [prefix, &[path.ident.to_string()]].concat();
                return self.read_use(&prefix, &path.tree, is_reexport);
            }
            UseTree::Group(group) => {
                return group
                    .items
                    .iter()
                    .for_each(|tree| self.read_use(prefix, tree, is_reexport));
            }
            UseTree::Name(name) => (name.ident.to_string(), None),
            UseTree::Rename(rename) => (rename.ident.to_string(), Some(rename.rename.to_string())),
            UseTree::Glob(_) => ("*".into(), None),
        };
        self.file.names.extend(prefix.first().into_iter().chain([&name]).cloned());
        let Some(mut path) = self.absolute(&[prefix, &[name]].concat()) else { return };
        path.pop_if(|last| last == "self");
        self.file.aliases.insert(alias.unwrap_or(path[path.len() - 1].clone()), path.clone());
        if !is_reexport {
            self.file.dependencies.push(path);
        }
    }
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| {
        attribute.path().is_ident("cfg")
            && attribute.parse_args::<syn::Ident>().is_ok_and(|name| name == "test")
    })
}

impl Visit<'_> for Reader<'_> {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Use(item) if !is_for_tests(&item.attrs) => {
                self.read_use(&[], &item.tree, !matches!(item.vis, Visibility::Inherited));
            }
            Item::Fn(item) if is_for_tests(&item.attrs) => {}
            Item::Impl(item) if is_for_tests(&item.attrs) => {}
            Item::Use(_) | Item::Mod(_) => {}
            _ => visit::visit_item(self, item),
        }
    }

    fn visit_visibility(&mut self, _: &Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        let names: Vec<_> = path.segments.iter().map(|part| part.ident.to_string()).collect();
        self.file.names.extend(names.first().into_iter().chain(names.last()).cloned());
        self.file.dependencies.extend(self.absolute(&names).filter(|_| names.len() > 1));
        visit::visit_path(self, path);
    }
}

/// Reads a module and all modules below it.
fn read_module(root: &Path, module: ModulePath, files: &mut BTreeMap<ModulePath, SourceFile>) {
    let place = module.iter().fold(root.to_owned(), |path, name| path.join(name));
    let candidates = [place.join("lib.rs"), place.join("mod.rs"), place.with_extension("rs")];
    let path = candidates.iter().find(|path| path.exists()).unwrap();
    let syntax = syn::parse_file(&std::fs::read_to_string(path).unwrap()).unwrap();
    let children = syntax.items.iter().filter_map(|item| match item {
        Item::Mod(child) if child.content.is_none() && !is_for_tests(&child.attrs) => {
            Some(child.ident.to_string())
        }
        _ => None,
    });
    let file = SourceFile { children: children.collect(), ..SourceFile::default() };
    let mut reader = Reader { module: &module, file };
    reader.visit_file(&syntax);
    let file = reader.file;
    for child in &file.children {
        read_module(root, [&module[..], std::slice::from_ref(child)].concat(), files);
    }
    files.insert(module, file);
}

/// The file that defines what `path` names, behind any re-exports. None if it names a folder.
fn definition(path: &[String], files: &BTreeMap<ModulePath, SourceFile>) -> Option<ModulePath> {
    let depth = (0..=path.len()).rev().find(|&depth| files.contains_key(&path[..depth]))?;
    let (module, rest) = path.split_at(depth);
    let Some(name) = rest.first() else {
        return files[module].children.is_empty().then(|| module.to_vec());
    };
    match files[module].aliases.get(name) {
        Some(origin) if origin[..] != path[..=depth] => {
            definition(&[origin, &rest[1..]].concat(), files)
        }
        _ => Some(module.to_vec()),
    }
}

/// Each file with each other file that it depends on.
fn imports(root: &str) -> BTreeSet<(ModulePath, ModulePath)> {
    let mut files = BTreeMap::new();
    read_module(root.as_ref(), Vec::new(), &mut files);
    let mut imports = BTreeSet::new();
    for (module, file) in &files {
        let targets = file.dependencies.iter().filter_map(|path| definition(path, &files));
        imports.extend(targets.filter(|to| to != module).map(|to| (module.clone(), to)));
    }
    assert!(imports.len() > files.len(), "the imports of {root} were not found");
    imports
}

/// The imports that are part of a circle. A subfolder counts as one unit among its neighbours.
fn circles(imports: &BTreeSet<(ModulePath, ModulePath)>) -> BTreeSet<String> {
    let between_neighbours = |(from, to): &(ModulePath, ModulePath)| {
        let shared = from.iter().zip(to).take_while(|(a, b)| a == b).count();
        // A folder's mod.rs is a file like the others in it.
        let unit = |path: &[String]| match path.get(shared) {
            Some(_) => path[..=shared].join("/"),
            None => format!("{}/mod.rs", path.join("/")),
        };
        (unit(from), unit(to))
    };
    let edges: BTreeSet<_> = imports.iter().map(between_neighbours).collect();
    let leads_to = |start: &String, goal: &String| {
        let mut seen = BTreeSet::from([start]);
        let mut open = vec![start];
        while let Some(unit) = open.pop() {
            let next = edges.iter().filter(|(from, _)| from == unit).map(|(_, to)| to);
            open.extend(next.filter(|to| seen.insert(to)));
        }
        seen.contains(goal)
    };
    let circular = edges.iter().filter(|(from, to)| leads_to(to, from));
    circular.map(|(from, to)| format!("{from} -> {to}")).collect()
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let circles = ["transport/src", "src"].map(|root| circles(&imports(root)));
    assert!(circles.iter().all(BTreeSet::is_empty), "in the transport, and in src: {circles:#?}");
}

#[test]
fn a_circle_through_a_subfolder_is_found() {
    let path = |text: &str| text.split('/').map(String::from).collect();
    let imports = [("a/x", "a/b/y"), ("a/b/z", "a/x"), ("a/x", "c")];
    let found = circles(&imports.map(|(from, to)| (path(from), path(to))).into());
    assert_eq!(Vec::from_iter(found), ["a/b -> a/x", "a/x -> a/b"]);
}

#[test]
fn folders_import_only_from_the_layers_below_them() {
    // What is not listed serves all, and so comes last.
    let layer = |name: &String| {
        LAYERS.iter().position(|layer| layer.contains(&name.as_str())).unwrap_or(LAYERS.len())
    };
    let goes_up = |(from, to): &(ModulePath, ModulePath)| {
        from[0] != to[0] && layer(&to[0]) < LAYERS.len() && layer(&to[0]) <= layer(&from[0])
    };
    let upwards = imports("src").into_iter().filter(goes_up);
    let upwards: Vec<_> =
        upwards.map(|(from, to)| format!("{} -> {}", from.join("/"), to.join("/"))).collect();
    assert!(upwards.is_empty(), "{upwards:#?}");
}

#[test]
fn each_dependency_on_the_outside_stays_in_its_folder() {
    let mut files = BTreeMap::new();
    read_module("src".as_ref(), Vec::new(), &mut files);
    let users_of = |name: &str| -> BTreeSet<_> {
        let users = files.iter().filter(|(_, file)| file.names.contains(name));
        users.map(|(module, _)| module[0].as_str()).collect()
    };
    for (name, folder) in
        [("clap", "cli"), ("stderr", "cli"), ("ProgressBar", "cli"), ("wgpu", "gpu")]
    {
        assert_eq!(Vec::from_iter(users_of(name)), [folder], "the users of {name}");
    }
    for name in ["print", "println", "eprint", "eprintln", "dbg", "quinn"] {
        assert!(users_of(name).iter().all(|&folder| folder == "cli"), "the users of {name}");
    }
}
