// Two turns of the Vercel AI SDK, the first with a tool call, and an embedding. It reads OPENAI_BASE_URL.
import { openai } from "@ai-sdk/openai";
import { embed, generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const model = openai("gpt-5.5");
const tools = { weather: tool({ inputSchema: z.object({ city: z.string() }), execute: async () => "sunny" }) };
const messages = [{ role: "user", content: "How is Oslo?" }];

const first = await generateText({ model, tools, messages, stopWhen: stepCountIs(3) });
messages.push(...first.response.messages, { role: "user", content: "And tomorrow?" });
const second = streamText({ model, tools, messages });
const { embedding } = await embed({ model: openai.embedding("text-embedding-3-small"), value: "Oslo" });

console.log(JSON.stringify([first.text, await second.text, embedding.length]));
