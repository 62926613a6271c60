//! Reads configuration files into entries and instances.
//!
//! Each format is parsed into a common [`tree`]. `document` classifies each document, and `decode` fills in the model.

mod argo;
mod decode;
mod definition;
mod document;
mod folder;
mod hcl;
mod held;
mod ports;
mod resource;
mod salvage;
mod serial;
mod tree;

use std::borrow::Cow;
use std::path::Path;
use std::sync::Arc;

pub use argo::{add_manifests, manifests};
pub use folder::{FileSet, walk};
pub use tree::same_key;

use crate::model::{Code, Diagnostic, Severity, Snapshot};
use tree::{Lines, Node, SyntaxError};

pub(crate) const MAX_FILE_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Yaml,
    Json,
    Hcl,
}

impl Format {
    pub fn of(path: &Path) -> Option<Self> {
        match &*path.extension()?.to_str()?.to_ascii_lowercase() {
            "yaml" | "yml" => Some(Self::Yaml),
            "json" => Some(Self::Json),
            "hcl" => Some(Self::Hcl),
            _ => None,
        }
    }
}

/// Reads one file, or one reply from Consul's API. Diagnostics use `name` as the file name.
///
/// `unknown_fields` is an error for what people write, and a warning for what a newer Consul may send.
pub fn read(name: &str, format: Format, bytes: &[u8], unknown_fields: Severity) -> Snapshot {
    read_documents(name, format, bytes, unknown_fields, document::read_all)
        .unwrap_or_else(|diagnostic| Snapshot { diagnostics: vec![*diagnostic], ..Snapshot::default() })
}

fn read_documents<T>(
    name: &str,
    format: Format,
    bytes: &[u8],
    unknown_fields: Severity,
    read_all: impl FnOnce(&decode::File, &[Node]) -> T,
) -> Result<T, Box<Diagnostic>> {
    let file: Arc<str> = name.into();
    let only = |diagnostic| Err(Box::new(Diagnostic { file: Some(file.clone()), ..diagnostic }));
    let (mut text, ..) = encoding_rs::UTF_8.decode(bytes);
    if text.contains('\r') {
        text = text.replace("\r\n", "\n").replace('\r', "\n").into();
    }
    if text.trim().is_empty() {
        return only(Diagnostic::error(Code::EmptyFile, "the file is empty").hint("delete it if that is meant"));
    }
    if text.contains('\0') {
        return only(Diagnostic::error(Code::Syntax, "the file holds NUL bytes").hint("save it as UTF-8"));
    }
    // As in Consul, an HCL file may hold JSON.
    let format = if format == Format::Hcl && text.trim_start().starts_with('{') { Format::Json } else { format };
    let text = if format == Format::Json { serial::without_comments(&text) } else { Cow::from(&*text) };
    let lines = Lines::new(&text);
    match parse(format, &text) {
        Ok(documents) if documents.iter().all(Node::is_null) => {
            only(Diagnostic::warning(Code::EmptyFile, "the file holds only comments or empty documents"))
        }
        Ok(documents) => {
            let file = decode::File { name: file, lines, repeats_merge: format == Format::Hcl, unknown_fields };
            Ok(read_all(&file, &documents))
        }
        Err(SyntaxError { at, code, cause }) => {
            only(Diagnostic { line: Some(lines.of(at)), ..Diagnostic::error(code, cause) })
        }
    }
}

fn parse(format: Format, text: &str) -> Result<Vec<Node<'_>>, SyntaxError> {
    match format {
        Format::Yaml => serial::yaml(text),
        Format::Json => serial::json(text),
        Format::Hcl => hcl::parse(text).map(|document| vec![document]),
    }
}
