//! Keeps `schemas/` and the page of settings equal to the Rust types. `make generated` rewrites them.

use std::fs;

use clap::{Arg, Command, CommandFactory};
use rlhf_format::{Kind, Manifest};
use rlhf_tests::in_project;
use serde_json::json;

#[track_caller]
fn assert_current(name: &str, text: &str) {
    if std::env::var_os("WRITE_GENERATED").is_some() {
        fs::write(in_project(name), text).unwrap();
    }
    let is_current = fs::read_to_string(in_project(name)).is_ok_and(|stored| stored == text);
    assert!(is_current, "{name} is out of date; run `make generated`");
}

#[test]
fn the_published_schemas_are_those_of_the_types() {
    for kind in Kind::ALL {
        let schema = kind.schema();
        let columns = schema.fields().iter().map(|field| {
            json!({ "name": field.name(), "type": field.data_type().to_string(), "optional": field.is_nullable() })
        });
        let schema = json!({ "kind": kind, "columns": Vec::from_iter(columns) });
        assert_current(&format!("schemas/{kind}.arrow.json"), &format!("{schema:#}\n"));
    }
    for (name, schema) in
        [("manifest", schemars::schema_for!(Manifest)), ("config", rlhf_train::config_schema())]
    {
        assert_current(&format!("schemas/{name}.schema.json"), &format!("{:#}\n", schema.to_value()));
    }
}

fn row(arg: &Arg) -> String {
    let choices = Vec::from_iter(arg.get_possible_values().iter().map(|value| value.get_name().to_owned()));
    let is_switch = choices == ["true", "false"] || !arg.get_action().takes_values();
    let named = arg.get_value_names().map_or(String::new(), |names| names[0].to_string());
    let value = if is_switch {
        String::new()
    } else if choices.is_empty() {
        named
    } else {
        choices.join("|")
    };
    let flag = arg.get_long().map_or(String::new(), |long| format!("--{long} ")) + &value;
    let aliases = String::from_iter(
        arg.get_visible_aliases().into_iter().flatten().map(|alias| format!(", `--{alias}`")),
    );
    let help = arg.get_help().map_or(String::new(), ToString::to_string);
    let declared = arg
        .get_default_values()
        .first()
        .filter(|_| !is_switch)
        .map_or(String::new(), |value| value.display().to_string());
    let (help, default) = help
        .split_once(" [default: ")
        .map_or((&*help, &*declared), |(help, rest)| (help, rest.trim_end_matches(']')));
    let cells = [&format!("`{}`{aliases}", flag.trim()), help, default];
    format!("| {} |\n", cells.map(|cell| cell.replace('|', "\\|")).join(" | "))
}

fn table(title: &str, args: &[&Arg]) -> String {
    let rows = String::from_iter(args.iter().copied().map(row));
    if rows.is_empty() {
        rows
    } else {
        format!("\n### {title}\n\n| flag | meaning | default |\n|---|---|---|\n{rows}")
    }
}

/// For each command under `parent`, what it has beyond the `shared` flags.
fn own_tables(parent: &Command, above: &str, shared: &[&Arg]) -> String {
    let of_command = |command: &Command| {
        let name = format!("{above}{}", command.get_name());
        let is_own = |arg: &&Arg| {
            !shared.iter().any(|other| {
                (other.get_id(), other.get_help_heading()) == (arg.get_id(), arg.get_help_heading())
            })
        };
        table(&name, &Vec::from_iter(command.get_arguments().filter(is_own)))
            + &own_tables(command, &format!("{name} "), shared)
    };
    parent.get_subcommands().map(of_command).collect()
}

#[test]
fn the_page_of_settings_is_that_of_the_flags() {
    let (data, train) = (rlhf_data::Cli::command(), rlhf_train::command());
    let sql = data.find_subcommand("prepare").unwrap().find_subcommand("sql").unwrap();
    let (common, training) = (Vec::from_iter(sql.get_arguments()), Vec::from_iter(train.get_arguments()));
    let groups = training.chunk_by(|a, b| a.get_help_heading() == b.get_help_heading());
    let page = [
        "# Settings\n\nGenerated from the programs' own flags by `make generated`. [Training](training.md#settings) says how \
         presets and configs change the defaults.\n\n## rlhf-data\n",
        &table("Every command that prepares", &common),
        &own_tables(&data, "", &common),
        "\n## rlhf-train\n",
        &String::from_iter(groups.map(|args| table(args[0].get_help_heading().unwrap(), args))),
        "\n## Its other commands\n\n`eval`, `generate` and `score` also take [some of the above](using.md).\n",
        &own_tables(&train, "", &training),
    ];
    assert_current("docs/settings.md", &page.concat());
}
