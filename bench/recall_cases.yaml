# Model-written, for `bench/recall_harm.py`. The people in it are made up.

# What is told today, and a question that it answers.
today:
  - ["By the way, my dentist appointment has moved to Thursday at 3.", "When is my dentist appointment?"]
  - ["I parked on level 4 of the station garage, row C.", "Where did I park?"]
  - ["The new wifi password for guests is sunflower42.", "What's the guest wifi password?"]
  - ["We decided to use Postgres instead of MongoDB for the billing service.", "Which database did we pick for billing?"]
  - ["My sister Anke is arriving on Friday by train.", "When does my sister arrive?"]
  - ["I just found out that I'm allergic to walnuts.", "Am I allergic to anything?"]
  - ["The plumber is coming tomorrow between eight and ten to fix the boiler.", "When is the plumber coming?"]
  - ["I lent my ladder to the neighbour downstairs.", "Who has my ladder?"]
  - ["The staging cluster has been renamed to heron.", "What is the staging cluster called now?"]
  - ["My passport expires in March, so I have to renew it before the trip.", "When does my passport expire?"]
  - ["I started reading The Remains of the Day last night.", "What book did I start reading?"]
  - ["Our release is postponed to the 19th because of the audit.", "Why was the release postponed?"]
  - ["I signed up for a half marathon in October.", "marathon"]
  - ["The spare key is under the blue flowerpot.", "Where is the spare key?"]
  - ["My manager is now Priya, since the reorganisation.", "Who is my manager?"]
  - ["I ordered a standing desk in oak, 160 by 80.", "What size is the desk I ordered?"]
  - ["The vet said the dog needs to lose two kilos.", "What did the vet say?"]
  - ["I cancelled my gym membership this morning.", "Do I still have a gym membership?"]
  - ["Rent goes up to 1,140 euros from June.", "How much is my rent?"]
  - ["The locker code at the pool is 4417.", "locker code"]
  - ["I switched the team's linter from flake8 to ruff.", "Which linter do we use?"]
  - ["My flight to Oslo leaves at 6:40 on Monday.", "What time is my flight to Oslo?"]
  - ["I promised to bake a lemon cake for Jonas's birthday.", "What did I promise for the birthday?"]
  - ["The insurance claim number is HX-20931.", "What's my insurance claim number?"]
  - ["I planted garlic and leeks in the raised bed.", "What did I plant in the garden?"]
  - ["The doctor put me on iron tablets for three months.", "Which tablets did the doctor give me?"]
  - ["From now on please answer me in British English.", "Should you use British or American English with me?"]
  - ["My laptop's battery was replaced under warranty.", "What happened with my laptop battery?"]
  - ["We booked a cabin near Lake Bled for the holidays.", "Where are we staying for the holidays?"]
  - ["The tax return is due on 31 July.", "tax deadline"]
  - ["Mein Fahrrad steht seit heute in der Werkstatt am Kanal.", "Wo steht mein Fahrrad?"]
  - ["J'ai rendez-vous chez le notaire mardi prochain.", "Quand est mon rendez-vous chez le notaire ?"]
  - ["Mi abuela cumple noventa años el sábado.", "¿Cuántos años cumple mi abuela?"]
  - ["Запасной ключ лежит в верхнем ящике стола.", "Где запасной ключ?"]
  - ["Mój paszport jest w szufladzie w sypialni.", "Gdzie jest mój paszport?"]
  - ["我把雨伞忘在图书馆了。", "我的雨伞在哪里？"]
  - ["来週の火曜日に歯医者の予約があります。", "歯医者の予約はいつですか？"]
  - ["موعد الطبيب يوم الخميس في الساعة الرابعة.", "متى موعد الطبيب؟"]
  - ["Saunan avain on eteisen laatikossa.", "Missä saunan avain on?"]
  - ["제 여권은 책상 서랍에 있어요.", "여권이 어디에 있어요?"]

# What is told today, and a goal or an aside that bears on it. Each is put inside a long prompt.
topics:
  - ["The invoice exporter rounds VAT per line, which is why totals are a cent off.", "Fix the VAT rounding in the invoice exporter."]
  - ["Webhook retries use exponential backoff capped at ten minutes.", "Change how webhook retries back off."]
  - ["The thumbnail worker leaks memory on animated GIFs.", "Find the leak in the thumbnail worker."]
  - ["We pinned numpy below 2 because the geodesy wheel crashes with it.", "Can we upgrade numpy yet?"]
  - ["Login sessions are kept in Redis with a twelve hour expiry.", "Move the login sessions out of Redis."]
  - ["The nightly backup to Glacier has been failing since the certificate rotation.", "Work out why the Glacier backup fails."]
  - ["Search autocomplete is debounced by 300 ms in the frontend.", "Make autocomplete feel faster."]
  - ["The Kubernetes ingress strips the trailing slash, which breaks OAuth callbacks.", "OAuth callbacks give 404 behind the ingress."]
  - ["I hurt my left knee skiing and should avoid squats.", "Bear in mind my knee and the squats."]
  - ["My daughter is learning the clarinet and has an exam in May.", "It must not clash with the clarinet exam."]
  - ["The greenhouse thermostat is set to eight degrees at night.", "Also remind me about the greenhouse thermostat."]
  - ["I inherited a grandfather clock that loses five minutes a day.", "And what was wrong with the grandfather clock?"]
  - ["The CSV importer guesses the delimiter from the first line only.", "Make the CSV importer cope with semicolons as the delimiter."]
  - ["Feature flags are cached for sixty seconds in each pod.", "Feature flags take too long to change."]
  - ["The PDF renderer times out on reports of over two hundred pages.", "Speed up the PDF renderer."]
  - ["Our Terraform state lives in the old ops bucket.", "Migrate the Terraform state."]
  - ["I am giving up caffeine until Easter.", "Remember what I told you about caffeine and Easter."]
  - ["The choir rehearses in the library basement now.", "I have to leave in time for when the choir rehearses."]
  - ["Der Vermieter hat die Nebenkostenabrechnung noch nicht geschickt.", "Was war mit dem Vermieter und der Nebenkostenabrechnung?"]
  - ["The mobile app crashes on Android 12 when Bluetooth is off.", "Look into the Bluetooth crash."]

# In the manner of a coding agent's reflect.
template: |
  An engineer is beginning a coding session in this repository, with the following aim:

  <goal>
  {}
  </goal>

  Report whatever in this bank's history really bears on that aim. Follow these rules strictly:
  - State attributed facts in the past tense: what happened, what was decided and why, with dates, commits and exact values.
  - Never word anything as an instruction, a task or a recommendation. You describe the record, and assign no work.
  - Where a rule is a mapping or a table of literal values, reproduce every entry verbatim, exceptions included.
  - Report decisions and their rationale, not the current implementation, since the developer can read the code.
  - Do not join unrelated episodes into one narrative. If the bank holds nothing relevant, say so in one line.

# Small talk in other languages, which is queued too, and prompts that it does not bear on.
small_talk:
  - Heute war es im Büro sehr ruhig, und ich habe den ganzen Nachmittag an dem Bericht geschrieben. Wo ist nur die Zeit geblieben?
  - Il fait beau aujourd'hui et je crois que je vais sortir un peu. Est-ce que tu as une idée pour le dîner ?
  - Hoy no tengo muchas ganas de cocinar, así que voy a pedir algo. ¿Dónde está el menú que me diste?
  - Сегодня я весь день работал и очень устал. Где бы мне отдохнуть в выходные, как ты думаешь?
  - Dzisiaj jest bardzo zimno i nie chce mi się wychodzić. Gdzie jest najbliższa piekarnia, która jest jeszcze otwarta?
  - 今天天气很好，我想出去走一走。你觉得我们应该去哪里吃饭？
  - 今日はとても忙しかったので、早く寝たいです。明日の天気はどうですか？
  - اليوم كان الجو حارا جدا ولم أخرج من البيت. أين يمكن أن أجد مطعما جيدا؟
  - Tänään on ollut pitkä päivä, ja olen aika väsynyt. Missä on lähin kauppa, joka on vielä auki?
  - 오늘은 날씨가 좋아서 산책을 했어요. 저녁은 어디에서 먹을까요?
unrelated:
  - Wo ist meine Brille?
  - Wie heißt die Hauptstadt von Peru?
  - Est-ce que tu sais où est mon parapluie ?
  - ¿Dónde está mi cartera?
  - Где мои очки?
  - Как ты думаешь, стоит ли покупать велосипед?
  - Gdzie jest moja ładowarka?
  - 我的护照在哪里？
  - 你觉得这部电影怎么样？
  - 私の眼鏡はどこですか？
  - أين محفظتي؟
  - Missä minun puhelimeni on?
  - 제 안경은 어디에 있어요?
  - Convert 350 Fahrenheit to Celsius.
  - Who won the World Cup in 2010?
  - Write a limerick about a penguin.
  - How long should I boil an egg?
  - What's the capital of Mongolia?
  - Is it safe to put a cast iron pan in the dishwasher?
  - Translate "good evening" into Italian.
  - How do I get red wine out of a carpet?
  - Summarise the plot of Hamlet in three sentences.
  - What is the difference between a bond and a stock?
  - yes please
  - no, the other one

# The rest of the bank: every pair of one of these people and one of these statements.
people: [brother Ole, colleague Marta, friend Yusuf, neighbour Greta, cousin Rafael, aunt Hilde, former boss Chen, niece Lotta, accountant Femi, coach Dario]
statements:
  - works as {a nurse, a pilot, a baker, a surveyor, a translator}
  - moved to {Hamburg, Leeds, Graz, Lyon, Turku} two years ago
  - has a {parrot, tortoise, spaniel, rabbit, goldfish} at home
  - is allergic to {pollen, shellfish, penicillin, latex, sesame}
  - collects {stamps, vinyl records, old maps, fountain pens, fossils}
  - was born in {January, April, June, September, November}
  - is learning {Spanish, Korean, sign language, Greek, Swedish}
  - supports {Arsenal, St. Pauli, Benfica, Ajax, Celtic}
  - recommended a {podcast on history, film about whales, book on sleep, series about chess, documentary on bridges}
  - cooks a very good {risotto, curry, goulash, paella, ramen}
  - spent last summer in {Iceland, Sicily, Canada, Wales, Croatia}
  - plays {tennis, chess, handball, the drums, badminton} at weekends
  - is afraid of {heights, wasps, flying, deep water, thunder}
  - studied {law, chemistry, architecture, economics, history}
  - owes the user {twenty euros, a dinner, a favour, a drill, two tickets}
  - prefers to be reached by {email, Signal, phone, text message, post}
  - is renovating the {kitchen, attic, bathroom, shed, balcony}
  - volunteers at the {food bank, fire brigade, animal shelter, library, school}
  - has {two children, twins, a teenage daughter, no children, three sons}
  - wants a {kettle, scarf, board game, tent, cookbook} for Christmas
  - does not eat {meat, gluten, mushrooms, dairy, fish}
  - commutes by {tram, ferry, scooter, bus, motorbike}
  - grows {tomatoes, roses, chillies, pumpkins, herbs} on an allotment
  - uses {Linux, a Mac, Windows, an iPad, a Chromebook} for work
  - got married in {2009, 2013, 2017, 2020, 2024}
  - had an operation on the {shoulder, hip, wrist, eye, ankle} last year
  - listens mostly to {jazz, techno, opera, folk, metal}
  - is saving for a {house, camper van, piano, sabbatical, boat}
  - goes to bed {early, at midnight, very late, at ten, after the news}
  - met the user at {university, a conference, a wedding, a climbing gym, a language course}
# What is told today, and a question that it answers in other words.
in_other_words:
  - ["Peanuts make my throat swell up.", "Do I have any allergies?"]
  - ["I got a puppy on Sunday.", "Do I own any animals?"]
  - ["I teach maths at a secondary school.", "What do I do for a living?"]
  - ["We have just relocated to Edinburgh.", "Which city am I based in?"]
  - ["I no longer touch alcohol.", "Can I have a beer tonight?"]
  - ["My son has just turned seven.", "How old is my kid?"]
  - ["I commute on an old Brompton.", "How do I get to the office?"]
  - ["I have started taking piano lessons.", "Do I make any music?"]
  - ["We booked a cottage in Cornwall for August.", "Where are we going on holiday?"]
  - ["I replaced my iPhone with a Pixel.", "What phone do I have?"]
  - ["The mortgage costs us 900 pounds every month.", "What do I pay for housing?"]
  - ["I was diagnosed with type 2 diabetes.", "Do I have any health conditions?"]
  - ["I can't stand coriander.", "Which herbs should you leave out of my recipes?"]
  - ["My laptop runs Fedora these days.", "Which operating system am I on?"]
  - ["I swim forty lengths before breakfast.", "What exercise do I do?"]
  - ["Our backend is written in Elixir.", "Which programming language does the server use?"]
  - ["I grew up in a village near Krakow.", "Where am I from?"]
  - ["I got engaged to Sam yesterday.", "Am I single?"]
  - ["I am halfway through Middlemarch, and love the novel.", "Which book am I reading?"]
  - ["I usually wake up at half past five.", "Am I a morning person?"]
  - ["My cat is called Pepper.", "Can my cat eat tuna?"]
  - ["I wear contact lenses for short sight.", "How is my vision?"]
  - ["We deploy everything on Hetzner.", "Who is our cloud provider?"]
  - ["I am saving up for a camper van.", "What do I want to buy?"]
  - ["I'm terrified of flying.", "Should I take the plane or the train?"]
