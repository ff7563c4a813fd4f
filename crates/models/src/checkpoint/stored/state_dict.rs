//! The tensors that a pickled state dict describes: each is a view of a storage kept outside the pickle.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::Entries;
use super::file::OpenFile;
use super::pickle::{Id, Object, Pickle};
use super::tensor::{Element, Tensor, span};

/// PyTorch's own limit.
const MOST_DIMENSIONS: usize = 64;

/// A run of numbers that tensors may share.
pub struct Storage<'a> {
    pub key: &'a str,
    /// Such as `FloatStorage`.
    class: &'a str,
    pub elements: usize,
    element_bytes: u64,
}

impl<'a> Storage<'a> {
    /// Every storage that `pickle` refers to, by key.
    pub fn all(pickle: &'a Pickle) -> Result<HashMap<&'a str, Self>> {
        let mut all = HashMap::<_, Self>::new();
        for object in &pickle.objects {
            let &Object::Persistent(id) = object else { continue };
            let storage = Self::parse(pickle, id)
                .context("its pickle describes a storage that is damaged or unknown")?;
            ensure!(
                all.get(storage.key).is_none_or(|first| first.bytes() == storage.bytes()),
                "it is damaged: the storage {} has two sizes",
                storage.key
            );
            all.insert(storage.key, storage);
        }
        Ok(all)
    }

    /// `("storage", class, key, device, elements)`, to which the older format adds `None`.
    fn parse(pickle: &'a Pickle, id: Id) -> Option<Self> {
        let &[_, class, key, _, elements, ref rest @ ..] = pickle.items(id)? else { return None };
        if rest.first().is_some_and(|&view| !matches!(pickle.objects[view], Object::None)) {
            return None;
        }
        let class = pickle.global(class)?.rsplit('.').next()?;
        let element_bytes = match class.strip_suffix("Storage")? {
            "ComplexDouble" => 16,
            "Double" | "Long" | "ComplexFloat" => 8,
            "Float" | "Int" | "QInt32" => 4,
            "Half" | "BFloat16" | "Short" => 2,
            "Byte" | "Char" | "Bool" | "Untyped" | "QInt8" | "QUInt8" | "QUInt4x2" | "QUInt2x4" => 1,
            _ => return None,
        };
        Some(Self { key: pickle.text(key)?, class, elements: pickle.count(elements)?, element_bytes })
    }

    pub fn bytes(&self) -> u64 {
        self.element_bytes.saturating_mul(self.elements as u64)
    }

    fn element(&self) -> Element {
        match self.class {
            "FloatStorage" => Element::F32,
            "HalfStorage" => Element::F16,
            "BFloat16Storage" => Element::BF16,
            other => Element::Other(format!("a {other}")),
        }
    }
}

/// `starts` has the first byte of each storage, all of whose bytes are in `file`.
pub fn entries(pickle: &Pickle, starts: &HashMap<&str, u64>, file: &Arc<OpenFile>) -> Result<Entries> {
    let mut entries = Entries::new();
    for (name, value) in pickle.members(pickle.root).into_iter().flatten() {
        let tensor = tensor_arguments(pickle, value).map(|arguments| {
            view(pickle, arguments, starts, file)
                .with_context(|| format!("it is damaged: {name} does not fit its storage"))
        });
        entries.insert(name.into(), tensor.transpose()?);
    }
    ensure!(
        entries.values().any(Option::is_some),
        "it holds no tensors by name; save the model's `state_dict()` with nothing around it"
    );
    Ok(entries)
}

/// `(storage, offset, shape, strides, ...)`, if `id` is a tensor or a parameter.
fn tensor_arguments(pickle: &Pickle, id: Id) -> Option<&[Id]> {
    let call = |id: Id| match pickle.objects[id] {
        Object::Call { function, arguments } => Some((pickle.global(function)?, pickle.items(arguments)?)),
        _ => None,
    };
    let (function, arguments) = match call(id)? {
        ("torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state", &[data, ..]) => {
            call(data)?
        }
        // A tensor with attributes of its own.
        ("torch._tensor._rebuild_from_type_v2", &[function, _, arguments, ..]) => {
            (pickle.global(function)?, pickle.items(arguments)?)
        }
        other => other,
    };
    matches!(function.strip_prefix("torch._utils._rebuild_tensor")?, "" | "_v2" | "_v3").then_some(arguments)
}

fn view(
    pickle: &Pickle,
    arguments: &[Id],
    starts: &HashMap<&str, u64>,
    file: &Arc<OpenFile>,
) -> Option<Tensor> {
    let &[storage, offset, shape, strides, ..] = arguments else { return None };
    let Object::Persistent(storage) = pickle.objects[storage] else { return None };
    let counts = |id| -> Option<Vec<usize>> {
        let items = pickle.items(id).filter(|items| items.len() <= MOST_DIMENSIONS)?;
        items.iter().map(|&item| pickle.count(item)).collect()
    };
    let (storage, shape, strides) = (Storage::parse(pickle, storage)?, counts(shape)?, counts(strides)?);
    let span = span(&shape, &strides)?;
    // An empty tensor may have any offset.
    let offset = if span == 0 { 0 } else { pickle.count(offset)? };
    if shape.len() != strides.len() || offset.checked_add(span)? > storage.elements {
        return None;
    }
    let start = starts.get(storage.key)? + offset as u64 * storage.element_bytes;
    Some(Tensor::packed(file.clone(), start, storage.element(), shape).with_strides(strides))
}
