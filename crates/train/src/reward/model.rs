//! A reward model's score at the last token of the prompt and the response, laid out as in its training.

use anyhow::Result;
use rlhf_models::Task;
use rlhf_ops::Weights;
use rlhf_text::{Chat, ChatTemplate, Message, Speaker};

use super::scorer::{Described, Scorer};
use super::{Exchange, Plan, Reward, RewardSettings, Scores};
use crate::job::Job;
use crate::method::CHAT_OPTIONS;
use crate::reading::Text;

struct Scoring {
    scorer: Scorer,
    chat: Chat,
    /// Whether a lone question goes through the template too.
    reads_chats: bool,
    /// Whether the policy's ids mean the same to it.
    shares_ids: bool,
}

pub fn plan(settings: &mut RewardSettings, job: &Job) -> Result<Plan> {
    const USER: &str = "--reward model";
    settings.allow(USER, &["model"])?;
    let own = Described::open(settings, USER, Task::Score)?;
    let template = ChatTemplate::load(&own.repo, &own.tokenizer)?;
    let reads_chats = template.is_some() && own.model.config(CHAT_OPTIONS) != false;
    let template = template.map_or_else(|| ChatTemplate::plain(&own.tokenizer), Ok)?;
    let chat = Chat::new(template.configured(own.model.config(CHAT_OPTIONS))?, &own.tokenizer)?;
    let shares_ids = own.tokenizer.fingerprint() == job.tokenizer.fingerprint();
    let description = format!("the score by {}", own.repo.name());
    let plan = own.plan(job, description, move |scorer| Scoring { scorer, chat, reads_chats, shares_ids });
    Ok(Plan { reads_other_columns: true, ..plan })
}

impl Scoring {
    /// A response that was cut off is ended like any other.
    fn encode(&self, exchange: &Exchange) -> Result<Vec<u32>> {
        let (tokenizer, row) = (&self.scorer.tokenizer, exchange.row);
        let stored = row.other_columns.get("messages").and_then(|messages| messages.as_array());
        // Decoding a row that has only ids would lose its template's tokens.
        if row.prompt.is_none() && stored.is_none() && self.shares_ids {
            return Ok([&row.prompt_ids[..], &exchange.ids].concat());
        }
        let mut messages = match stored {
            Some(messages) => messages.iter().map(Message::from_json).collect::<Result<_>>()?,
            None => vec![Message::new(Speaker::User, &exchange.prompt)],
        };
        if self.reads_chats || messages.iter().filter(|message| !message.speaker.instructs()).count() > 1 {
            // The space after a prompt such as `Assistant:` is the template's to write.
            messages.push(Message::new(
                Speaker::Assistant,
                exchange.response.strip_prefix(' ').unwrap_or(&exchange.response),
            ));
            return tokenizer.encode(
                &self
                    .chat
                    .text(&messages, row.other_columns.get("tools").filter(|tools| tools.is_array()))?,
            );
        }
        let answer = tokenizer.encode_answer(&exchange.response)?;
        Ok(tokenizer
            .encode_prompt(&exchange.prompt)?
            .into_iter()
            .chain(answer)
            .chain(tokenizer.special().eos)
            .collect())
    }
}

impl Reward for Scoring {
    fn model(&self) -> Option<(&rlhf_models::Model, &Weights)> {
        Some((&self.scorer.model, &self.scorer.weights))
    }

    fn score(&mut self, job: &Job, _: &Weights, batch: &[Exchange]) -> Result<Scores> {
        let (mut scores, mut texts) = (Scores::default(), Vec::new());
        for (place, exchange) in batch.iter().enumerate() {
            let whole = self.encode(exchange)?;
            let ids = self.scorer.end_of(&whole);
            scores.cut_inputs.extend((ids.len() < whole.len()).then_some(place));
            texts.push(Text::read_at_end(exchange.group, ids));
        }
        Ok(Scores { values: self.scorer.outputs(job, &texts)?.flatten_all()?.to_vec1()?, ..scores })
    }
}
