// Runs a tool loop on each API, plain and streamed, then a call past its cap. Prints what came back.
import Anthropic from "@anthropic-ai/sdk";
import OpenAI from "openai";

const [url, apiKey] = process.argv.slice(2);
const anthropic = new Anthropic({ baseURL: url, apiKey });
const openai = new OpenAI({ baseURL: `${url}/v1`, apiKey });
const question = { role: "user", content: "Weather?" };
const parameters = { type: "object", properties: { city: { type: "string" } } };

const loops = {
  async messages(streamed, options) {
    const ask = (...more) => {
      const tools = [{ name: "weather", input_schema: parameters }];
      const body = { model: "flat", max_tokens: 1000, tools, messages: [question, ...more] };
      const api = anthropic.messages;
      return streamed ? api.stream(body, options).finalMessage() : api.create(body, options);
    };
    const { content } = await ask();
    const call = content.at(-1);
    const result = { type: "tool_result", tool_use_id: call.id, content: "sunny" };
    const reply = await ask({ role: "assistant", content }, { role: "user", content: [result] });
    return { city: call.input.city, text: reply.content[0].text };
  },

  async responses(streamed, options) {
    const ask = (...more) => {
      const tools = [{ type: "function", name: "weather", parameters }];
      const body = { model: "simulated", tools, input: [question, ...more] };
      const api = openai.responses;
      return streamed ? api.stream(body, options).finalResponse() : api.create(body, options);
    };
    const { output } = await ask();
    const call = output.at(-1);
    const reply = await ask(...output, { type: "function_call_output", call_id: call.call_id, output: "sunny" });
    return { city: JSON.parse(call.arguments).city, text: reply.output.at(-1).content[0].text };
  },

  async chat(streamed, options) {
    const ask = async (...more) => {
      const tools = [{ type: "function", function: { name: "weather", parameters } }];
      const body = { model: "simulated", tools, messages: [question, ...more] };
      const api = openai.chat.completions;
      const reply = await (streamed ? api.stream(body, options).finalChatCompletion() : api.create(body, options));
      return reply.choices[0].message;
    };
    const message = await ask();
    const [call] = message.tool_calls;
    const reply = await ask(message, { role: "tool", tool_call_id: call.id, content: "sunny" });
    return { city: JSON.parse(call.function.arguments).city, text: reply.content };
  },
};

const penniless = { headers: { "X-Earmark-Run": "penniless", "X-Earmark-Run-Cap": "0" } };
const seen = {};
for (const [name, loop] of Object.entries(loops)) {
  seen[name] = {
    plain: await loop(false),
    streamed: await loop(true),
    refused: await loop(false, penniless).catch((error) => [error.status, error.headers.get("x-earmark-reason")]),
  };
}
console.log(JSON.stringify(seen));
