//! `numaheap run`: becomes a program, with `libnumaheap.so` preloaded.
//!
//! When preloading can't work, the dynamic loader says little or nothing, and the program runs on
//! its usual allocator. So everything that would lead to that is looked for first, and refused.

use std::env;
use std::error::Error;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use elf::ElfStream;
use elf::abi::{ET_DYN, PT_INTERP};
use elf::endian::AnyEndian;

use crate::options::{Config, Options, PROFILE_FOLDER};
use crate::{Result, printable};

const LIBRARY: &str = "libnumaheap.so";

// The statuses of `env` and the shells, which a program is unlikely to use itself.
const REFUSED: u8 = 125;
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// How much of a script's first line the kernel reads.
const SHEBANG_LEN: u64 = 256;

#[derive(clap::Args)]
pub struct Arguments {
    /// The path of libnumaheap.so [default: $NUMAHEAP_LIBRARY, or else a search]
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
    /// Write heap profiles to a folder, at the peak, at exit and on request
    #[arg(long, value_name = "FOLDER", num_args = 0..=1, require_equals = true, default_missing_value = PROFILE_FOLDER)]
    profile: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Returns only if the program was not started: why not, and the status to exit with.
pub fn main(arguments: &Arguments) -> (Box<dyn Error>, u8) {
    let name = &arguments.command[0];
    let is_folder = arguments.command.get(1).is_some_and(|next| next == "--");
    let program = match which::which(name) {
        Err(_) if arguments.profile.is_some() && is_folder => {
            return (format!("for a folder of profiles, write --profile={name:?}").into(), REFUSED);
        }
        Ok(program) => program,
        // Starting it will fail, and say why.
        Err(_) if name.as_bytes().contains(&b'/') => name.into(),
        Err(_) => return (format!("{name:?} is not on PATH{}", hint(name)).into(), NOT_FOUND),
    };
    let variables = check_variables().and_then(|options| {
        let library = find_library(arguments.library.as_deref())?;
        let preload = ("LD_PRELOAD", preload_for(&program, &library)?);
        Ok([preload].into_iter().chain(outputs(&options, arguments.profile.as_deref())?))
    });
    let error = match variables {
        Ok(variables) => {
            Command::new(&program).arg0(name).args(&arguments.command[1..]).envs(variables).exec()
        }
        Err(error) => return (error, REFUSED),
    };
    let (reason, status) = match error.kind() {
        ErrorKind::NotFound if program.exists() => ("its interpreter is missing".into(), NOT_FOUND),
        ErrorKind::NotFound => (error.to_string(), NOT_FOUND),
        _ => (error.to_string(), NOT_EXECUTABLE),
    };
    (format!("can't run {name:?}: {reason}").into(), status)
}

/// What the user may have meant by a name that is not on `PATH`.
fn hint(name: &OsStr) -> String {
    if Path::new(name).is_file() {
        format!("; for the file in this folder, write ./{}", name.to_string_lossy())
    } else if name.as_bytes().contains(&b'=') {
        "; set variables before `numaheap run`, not after it".into()
    } else {
        String::new()
    }
}

/// The heap would only warn, where nobody may look, and the program would run without its limit.
fn check_variables() -> Result<Options> {
    let mut complaints = String::new();
    let options = Options::resolve_telling(&Config::new(), &mut |line| {
        complaints += &format!("\n  {}", printable(&line.to_string()));
    });
    match complaints.is_empty() {
        true => Ok(options),
        false => Err(format!("not starting the program, as the heap would be{complaints}").into()),
    }
}

/// The variables that name where reports go, checked, and absolute so that all the program's children
/// agree on them.
fn outputs(options: &Options, flag: Option<&Path>) -> Result<Vec<(&'static str, OsString)>> {
    let path = |bytes| PathBuf::from(OsStr::from_bytes(bytes));
    let mut variables = Vec::new();
    if let Some(file) = options.stats_file.map(path) {
        // Opening a named pipe would wait for its reader.
        if !file.exists() || file.is_file() || file.is_dir() {
            let opened = File::options().append(true).create(true).open(&file);
            opened.map_err(|error| format!("NUMAHEAP_STATS names {file:?}: {error}"))?;
        }
        variables.push(("NUMAHEAP_STATS", file.into_os_string()));
    }
    if let Some(folder) = flag.map(path::absolute).transpose()?.or(options.profile.map(path)) {
        fs::create_dir_all(&folder).map_err(|error| format!("can't make {folder:?}: {error}"))?;
        variables.push(("NUMAHEAP_PROFILE", folder.into_os_string()));
    }
    match variables.iter().find(|(_, path)| path.to_str().is_none()) {
        Some((name, path)) => {
            Err(format!("{name} can't carry {path:?}, which is not UTF-8").into())
        }
        None => Ok(variables),
    }
}

/// An absolute path, since the program and its children may change directory.
fn find_library(flag: Option<&Path>) -> Result<PathBuf> {
    let variable = env::var_os("NUMAHEAP_LIBRARY").filter(|path| !path.is_empty());
    let named = (flag.map(|path| ("--library", path)))
        .or_else(|| Some(("NUMAHEAP_LIBRARY", Path::new(variable.as_ref()?))));
    if let Some((source, path)) = named {
        let path = match path.is_dir() {
            true => path.join(LIBRARY),
            false => path.to_owned(),
        };
        fs::metadata(&path).map_err(|error| format!("{source} names {path:?}: {error}"))?;
        return Ok(path::absolute(path)?);
    }

    let this_program = env::current_exe()?;
    let beside = this_program.parent().unwrap_or(Path::new("/"));
    let mut folders = vec![beside.to_owned(), beside.with_file_name("lib")];
    let multiarch = format!("/usr/lib/{}-linux-gnu", env::consts::ARCH);
    let system = ["/usr/local/lib", "/usr/local/lib64", &multiarch, "/usr/lib64", "/usr/lib"];
    folders.extend(system.map(PathBuf::from));
    let mut candidates = folders.iter().map(|folder| folder.join(LIBRARY));
    candidates.find(|path| path.is_file()).ok_or_else(|| {
        let message = format!(
            "{LIBRARY} is in none of {folders:?}\n\
             Build it with `cargo build --release -p numaheap-capi`, then copy \
             target/release/{LIBRARY} to one of them, or name it with --library or NUMAHEAP_LIBRARY."
        );
        message.into()
    })
}

/// The value of `LD_PRELOAD` that puts `library` into `program`. Ours comes first, so that its
/// `malloc` wins over any other in the list.
fn preload_for(program: &Path, library: &Path) -> Result<OsString> {
    check_name(library)?;
    let ours = Binary::read(library)
        .filter(|binary| binary.is_shared)
        .ok_or_else(|| format!("{library:?} is not a shared library that we can read"))?;
    check_program(&interpreter(program).unwrap_or(program.to_owned()), &ours)?;

    let mut preload = library.as_os_str().to_owned();
    let existing = env::var_os("LD_PRELOAD").unwrap_or_default();
    let entries = existing.as_bytes().split(|byte| b" :".contains(byte));
    for entry in entries.map(OsStr::from_bytes) {
        if !entry.is_empty() && entry != library {
            preload.extend([OsStr::new(":"), entry]);
        }
    }
    Ok(preload)
}

/// The loader splits the list at spaces and colons, expands `$LIB` and the like, and has no escape.
fn check_name(library: &Path) -> Result<()> {
    let name = library.to_string_lossy();
    let special = [" ", ":", "$ORIGIN", "$LIB", "$PLATFORM", "${"];
    match special.into_iter().find(|text| name.contains(text)) {
        Some(text) => Err(format!(
            "LD_PRELOAD can't carry {library:?}, because it contains {text:?}; \
             link or copy the library to a plainer path, and name that with --library"
        )
        .into()),
        None => Ok(()),
    }
}

fn check_program(program: &Path, library: &Binary) -> Result<()> {
    let reason = match Binary::read(program) {
        Some(binary) if !binary.has_loader => {
            "is statically linked, so no library can be preloaded into it; link it dynamically \
             or, if it is in Rust, make NumaHeap its #[global_allocator]"
        }
        Some(binary) if binary.architecture != library.architecture => {
            "is built for another architecture than the library"
        }
        _ if changes_identity(program) => {
            "is set-user-ID or set-group-ID, so the loader would ignore the library"
        }
        _ => return Ok(()),
    };
    Err(format!("{program:?} {reason}").into())
}

#[allow(unsafe_code)]
fn changes_identity(program: &Path) -> bool {
    // SAFETY: both calls only return a number.
    let (user, group) = unsafe { (libc::getuid(), libc::getgid()) };
    fs::metadata(program).is_ok_and(|file| {
        let has = |bit| file.is_file() && file.mode() & bit != 0;
        (has(libc::S_ISUID) && file.uid() != user) || (has(libc::S_ISGID) && file.gid() != group)
    })
}

/// The program that the kernel really starts for a script.
fn interpreter(script: &Path) -> Option<PathBuf> {
    let mut start = Vec::new();
    open(script)?.take(SHEBANG_LEN).read_to_end(&mut start).ok()?;
    let line = start.strip_prefix(b"#!")?.trim_ascii_start();
    let path = line.split(u8::is_ascii_whitespace).next()?;
    Some(OsStr::from_bytes(path).into())
}

/// Opens a regular file only: a named pipe would make us wait.
fn open(path: &Path) -> Option<File> {
    path.is_file().then(|| File::open(path).ok())?
}

/// What an ELF file's headers say.
struct Binary {
    architecture: (u16, elf::file::Class),
    is_shared: bool,
    has_loader: bool,
}

impl Binary {
    fn read(path: &Path) -> Option<Self> {
        let file = ElfStream::<AnyEndian, _>::open_stream(open(path)?).ok()?;
        Some(Self {
            architecture: (file.ehdr.e_machine, file.ehdr.class),
            is_shared: file.ehdr.e_type == ET_DYN,
            has_loader: file.segments().iter().any(|it| it.p_type == PT_INTERP),
        })
    }
}
