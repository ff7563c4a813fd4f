//! Two responses, ranked by votes or by scores.

use std::cmp::Ordering;

use anyhow::{Result, bail, ensure};
use rlhf_format::UsageError;
use rlhf_source::{Field, Record, Role, Value};

use super::doubt::Doubt;

// The other names of a first and a second go together by position.
pub const FIRST: Role = Role::new(
    "first",
    &[
        "response_0",
        "response_1",
        "response_a",
        "answer_0",
        "answer_1",
        "answer_a",
        "output_1",
        "output_a",
        "completion_1",
        "completion_a",
    ],
);
pub const SECOND: Role = Role::new(
    "second",
    &[
        "response_1",
        "response_2",
        "response_b",
        "answer_1",
        "answer_2",
        "answer_b",
        "output_2",
        "output_b",
        "completion_2",
        "completion_b",
    ],
);
pub const FIRST_SCORE: Role =
    Role::new("first_score", &["score_0", "score_1", "score_a", "rating_1", "rating_a"]);
pub const SECOND_SCORE: Role =
    Role::new("second_score", &["score_1", "score_2", "score_b", "rating_2", "rating_b"]);
pub const VOTE: Role = Role::new(
    "vote",
    &[
        "votes",
        "winner",
        "label",
        "preference",
        "preferred",
        "choice",
        "better_response_id",
        "annotator1",
        "annotator2",
        "annotator3",
        "annotator4",
        "annotator5",
    ],
);
const TIES: [&str; 5] = ["tie", "draw", "equal", "both", "neither"];

pub struct Votes {
    /// `--votes`: what stands for the first response, the second, and perhaps a tie.
    spellings: Vec<String>,
    /// Beside responses 1 and 2, a vote of 0 is a tie, unless the votes count from 0.
    zero: Doubt,
}

type Ranked<'r> = (&'static str, Option<[Field<'r>; 2]>);

impl Votes {
    pub fn new(spellings: &[String]) -> Result<Self> {
        let spellings: Vec<_> = spellings.iter().map(|text| text.trim().to_lowercase()).collect();
        let is_valid = matches!(&spellings[..], [] | [_, _] | [_, _, _])
            && (0..spellings.len()).all(|at| !spellings[..at].contains(&spellings[at]));
        ensure!(is_valid, UsageError("--votes takes FIRST,SECOND or FIRST,SECOND,TIE".into()));
        Ok(Self { spellings, zero: Doubt::default() })
    }

    /// The layout's name and, unless they tie, the better response and the worse. `None` for a row
    /// that has no two responses.
    pub fn rank<'r>(&self, record: &'r Record) -> Result<Option<Ranked<'r>>> {
        let Some([first, second]) = two(record, &FIRST, &SECOND)? else { return Ok(None) };
        let scores = two(record, &FIRST_SCORE, &SECOND_SCORE)?.filter(|_| record.named(&VOTE).is_none());
        let ballots = if record.named(&FIRST_SCORE).is_some() { Vec::new() } else { ballots(record)? };
        let (kind, order) = match (scores, ballots.first()) {
            (Some([score, _]), Some(vote)) => bail!(
                "`{}` or `{}` could rank the responses; say which with --column vote=NAME, or with --column first_score=NAME and second_score",
                vote.column,
                score.column
            ),
            (Some(scores), None) => {
                let [a, b] =
                    scores.map(|score| score.value.as_number().ok_or_else(|| score.mismatch("a number")));
                ("two responses and their scores", a?.partial_cmp(&b?).unwrap_or(Ordering::Equal))
            }
            (None, Some(_)) => {
                ("two responses and a vote", self.count(&ballots, [first.column, second.column])?)
            }
            (None, None) => return Err(record.require(&VOTE)?.mismatch("a vote")),
        };
        Ok(Some((
            kind,
            order.is_ne().then_some(if order.is_gt() { [first, second] } else { [second, first] }),
        )))
    }

    pub fn end_input(&self) -> Result<()> {
        ensure!(
            !self.zero.remains(),
            "its votes have a 0 and never a 2, so 0 may be a tie or the first response; say which with --votes 1,2,0 or --votes 0,1"
        );
        Ok(())
    }

    /// A response wins with more votes than the other has, and more than a tie has.
    fn count(&self, ballots: &[Field], responses: [&str; 2]) -> Result<Ordering> {
        let mut counts = [0; 3];
        for &ballot in ballots {
            match &*ballot.structure()? {
                Value::List(votes) => votes.iter().try_for_each(|value| {
                    self.read(Field { value, ..ballot }, responses).map(|side| counts[side] += 1)
                })?,
                _ => counts[self.read(ballot, responses)?] += 1,
            }
        }
        let [first, second, tie] = counts;
        Ok(if first.max(second) > tie { first.cmp(&second) } else { Ordering::Equal })
    }

    /// 0 for the first response, 1 for the second and 2 for a tie.
    fn read(&self, vote: Field, responses: [&str; 2]) -> Result<usize> {
        let word = vote.value.as_number().map_or_else(
            || anyhow::Ok(vote.text()?.trim().to_lowercase()),
            |number| Ok(number.to_string()),
        )?;
        if let Some(side) = self.spellings.iter().position(|spelling| *spelling == word) {
            return Ok(side);
        }
        if word.split([' ', '_']).next().is_some_and(|start| TIES.contains(&start)) {
            return Ok(2);
        }
        // A vote names a response as its column does: 1, `b`, `model_a`.
        let names = responses.map(str::to_lowercase);
        let marks = names.each_ref().map(|name| name.chars().last().map(String::from).unwrap_or_default());
        let named = word.rsplit([' ', '_']).next().unwrap_or_default();
        let side = (0..2).find(|&side| word == names[side] || marks[0] != marks[1] && named == marks[side]);
        match side.or((marks == ["1", "2"] && word == "0").then_some(2)).filter(|_| self.spellings.is_empty())
        {
            Some(side) => {
                match side {
                    1 => self.zero.settle(),
                    2 => self.zero.raise(),
                    _ => {}
                }
                Ok(side)
            }
            None => bail!(
                "`{}` is {}; say which votes stand for `{}`, `{}` and a tie with --votes FIRST,SECOND,TIE",
                vote.column,
                vote.value.describe(),
                responses[0],
                responses[1]
            ),
        }
    }
}

fn two<'r>(record: &'r Record, first: &Role, second: &Role) -> Result<Option<[Field<'r>; 2]>> {
    if record.named(first).or(record.named(second)).is_some() {
        let own = |role: &Role| record.require(&Role::new(role.name, &[]));
        return Ok(Some([own(first)?, own(second)?]));
    }
    let names = first.other_names.iter().zip(second.other_names).chain([(&first.name, &second.name)]);
    let Some((a, b)) = names.into_iter().find(|(a, b)| record.peek(a).is_some() && record.peek(b).is_some())
    else {
        return Ok(None);
    };
    Ok(record.column(a)?.zip(record.column(b)?).map(Into::into))
}

/// The columns of votes: those named, with commas between; the one with a vote's name; or each annotator's.
fn ballots<'r>(record: &'r Record) -> Result<Vec<Field<'r>>> {
    let annotators = VOTE
        .other_names
        .iter()
        .copied()
        .filter(|name| name.starts_with("annotator") && record.peek(name).is_some());
    let names: Vec<_> =
        record.named(&VOTE).map_or_else(|| annotators.collect(), |names| names.split(',').collect());
    let mut fields = Vec::new();
    for name in &names {
        fields.push(record.column(name)?.ok_or_else(|| record.missing(name, &VOTE))?);
    }
    if names.is_empty() {
        fields.extend(record.find(&VOTE)?);
    }
    fields.retain(|field| !field.value.is_blank());
    Ok(fields)
}
