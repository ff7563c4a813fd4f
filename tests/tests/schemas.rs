//! Keeps `schemas/` equal to the Rust types. `make schemas` rewrites it.

use std::fs;

use rlhf_format::{Kind, Manifest};
use rlhf_tests::in_project;
use serde_json::json;

#[test]
fn the_published_schemas_are_those_of_the_types() {
    let arrow = Kind::ALL.map(|kind| {
        let schema = kind.schema();
        let columns = schema.fields().iter().map(|field| {
            json!({ "name": field.name(), "type": field.data_type().to_string(), "optional": field.is_nullable() })
        });
        (format!("{kind}.arrow.json"), json!({ "kind": kind, "columns": Vec::from_iter(columns) }))
    });
    let json = [("manifest", schemars::schema_for!(Manifest)), ("config", rlhf_train::config_schema())];
    for (name, schema) in
        json.map(|(name, schema)| (format!("{name}.schema.json"), schema.into())).into_iter().chain(arrow)
    {
        let (path, text) = (in_project("schemas").join(&name), format!("{schema:#}\n"));
        if std::env::var_os("WRITE_SCHEMAS").is_some() {
            fs::write(&path, &text).unwrap();
        }
        assert!(
            fs::read_to_string(path).is_ok_and(|stored| stored == text),
            "{name} is out of date; run `make schemas`"
        );
    }
}
